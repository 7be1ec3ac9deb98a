#pragma once

#include "millpond/dlpack_abi.h"
#include "share/counters.hpp"
#include "share/handle.hpp"
#include "share/wire.hpp"

namespace millpond::core {

/// Pages, or one segment, as their sender has mapped them.
struct PageList {
  struct Header {
    Address begin;  ///< In the sender.
    Bytes page_size;
    std::uint64_t is_segment;
  };

  static PageList of(const Backing& backing) {
    PageList list{{backing.begin, backing.page_size, backing.is_segment}};
    for (const Backing::Page& page : backing.pages) list.serials.push_back(page.serial);
    return list;
  }
  void put_into(Message& message) const { message.put(header, serials); }
  static PageList take_from(Message& message) {
    return {message.take<Header>(), message.take<decltype(serials)>()};
  }
  [[nodiscard]] Range range() const { return {header.begin, serials.size() * header.page_size}; }

  Header header{};
  std::vector<std::uint64_t> serials;
};

/// Shows that a receiver may ask for some pages: a lease, or else the handle of an export.
struct Permit {
  std::uint64_t lease = 0;
  Handle handle;
};

/// A shared array as its receiver is told of it.
struct Parcel {
  struct Header {
    millpond_dl_dtype dtype;
    std::uint32_t padding;
    std::uint64_t flags;
    Bytes offset;  ///< Of the first element, from the start of the first page.
  };

  void put_into(Message& message) const {
    pages.put_into(message.put(header, shape, strides, writes));
  }
  static Parcel take_from(Message& message) {
    return {message.take<Header>(), message.take<decltype(shape)>(),
            message.take<decltype(strides)>(), message.take<decltype(writes)>(),
            PageList::take_from(message)};
  }

  Header header{};
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  std::vector<Signal> writes;
  PageList pages;
};

/// One send of an export, as its receiver is told of it.
struct SendNote {
  Handle handle;  ///< Of the export.
  std::uint64_t number = 0;
  std::array<Signal, 2> writes{};  ///< One that is not needed is all 0, and so has passed.
};

}  // namespace millpond::core
