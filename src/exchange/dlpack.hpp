#pragma once

#include "exchange/array.hpp"

namespace millpond::core {

/// A managed tensor that holds a reference to `array`, ready on `consumer`.
millpond_dl_managed* export_unversioned(Array& array, std::optional<StreamHandle> consumer);
millpond_dl_versioned* export_versioned(Array& array, std::uint64_t flags,
                                        std::optional<StreamHandle> consumer);

}  // namespace millpond::core
