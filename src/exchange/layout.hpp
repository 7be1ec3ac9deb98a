#pragma once

#include <optional>
#include <vector>

#include "device/device.hpp"
#include "millpond/dlpack_abi.h"

namespace millpond::core {

/// A checked DLPack tensor that owns its shape and strides.
class Layout {
 public:
  /// Throws MILLPOND_UNREPRESENTABLE, naming the fault. `data` may be null until `place`.
  Layout(const millpond_dl_tensor& tensor, std::uint64_t flags);
  Layout(Layout&&) = default;
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;
  Layout& operator=(Layout&&) = delete;
  ~Layout() = default;

  void place(Address data) { tensor_.data = reinterpret_cast<void*>(data); }

  [[nodiscard]] const millpond_dl_tensor& tensor() const { return tensor_; }
  [[nodiscard]] std::uint64_t flags() const { return flags_; }
  [[nodiscard]] Address data() const { return reinterpret_cast<Address>(tensor_.data); }
  /// The size of a row-major copy.
  [[nodiscard]] Bytes bytes() const { return bytes_; }
  /// From the lowest byte of any element to the highest.
  [[nodiscard]] Range span() const;
  /// The device of ours that orders work on this memory, if any.
  [[nodiscard]] std::optional<int> device() const;
  /// How to make a row-major copy. It has no axes if the array is row-major.
  [[nodiscard]] Gather elements() const;

 private:
  [[nodiscard]] Bytes item_bits() const;

  millpond_dl_tensor tensor_;
  std::uint64_t flags_;
  std::vector<std::int64_t> extents_;  ///< The shape, then the strides.
  Bytes bytes_ = 0;
};

millpond_dl_device dl_device_of(int device);

}  // namespace millpond::core
