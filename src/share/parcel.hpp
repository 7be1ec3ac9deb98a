#pragma once

#include "millpond/dlpack_abi.h"
#include "share/counters.hpp"
#include "share/wire.hpp"

namespace millpond::core {

/// A shared array as its receiver is told of it.
struct Parcel {
  struct Header {
    millpond_dl_dtype dtype;
    std::uint32_t is_segment;
    std::uint64_t flags;
    Bytes page_size;
    Bytes offset;  ///< Of the first element, from the start of the first page.
  };

  void put_into(Message& message) const { message.put(header, shape, strides, pages, writes); }
  static Parcel take_from(Message& message) {
    return {message.take<Header>(), message.take<decltype(shape)>(),
            message.take<decltype(strides)>(), message.take<decltype(pages)>(),
            message.take<decltype(writes)>()};
  }

  Header header{};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::vector<std::uint64_t> pages;  ///< Their serial numbers.
  std::vector<Signal> writes;
};

}  // namespace millpond::core
