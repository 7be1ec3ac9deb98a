#pragma once

#include "share/link.hpp"
#include "share/parcel.hpp"

namespace millpond::core {

/// A sender's pages or segment at addresses of this process.
class Mapping {
 public:
  Mapping(Device& device, const Parcel& parcel, Link& link, std::uint64_t loan)
      : device_(device), page_size_(parcel.header.page_size) {
    if (parcel.header.is_segment != 0) {
      const Ticket ticket{.words = link.ask(Request::kPage, loan, std::uint64_t{0}).take<Words>()};
      begin_ = device.port().open_segment(ticket);
      return;
    }
    reserved_ = parcel.pages.size() * page_size_;
    begin_ = device.reserve(reserved_, kSmallPage);
    try {
      for (; mapped_ < reserved_; mapped_ += page_size_) {
        Message reply = link.ask(Request::kPage, loan, mapped_ / page_size_);
        device.port().map_ticket({begin_ + mapped_, page_size_},
                                 {descriptor_in(reply), reply.take<Words>()});
      }
    } catch (const Error&) {
      undo();
      throw;
    }
  }
  /// No work may be left on it.
  ~Mapping() { undo(); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  [[nodiscard]] Address begin() const { return begin_; }

 private:
  using Words = decltype(Ticket::words);

  void undo() noexcept {
    if (reserved_ == 0) {
      device_.port().close_segment(begin_);
      return;
    }
    for (Bytes at = 0; at < mapped_; at += page_size_) device_.unmap({begin_ + at, page_size_});
    device_.unreserve({begin_, reserved_});
  }

  Device& device_;
  Bytes page_size_;
  Address begin_ = 0;
  Bytes reserved_ = 0;  ///< 0 for a segment.
  Bytes mapped_ = 0;
};

}  // namespace millpond::core
