#pragma once

#include <array>
#include <limits>
#include <vector>

#include "device/device.hpp"
#include "pages/copy_store.hpp"

namespace millpond::core {

/// Blocks of up to 1 MiB lie on small pages, so that a scalar pins little.
enum SizeClass : std::uint8_t { kSmall, kLarge };
constexpr std::array kSizeClasses{kSmall, kLarge};
constexpr SizeClass size_class_of(Bytes size) { return size <= kMiB ? kSmall : kLarge; }
constexpr Bytes page_size_of(SizeClass pages) { return pages == kSmall ? kSmallPage : kLargePage; }
template <class T>
using PerClass = std::array<T, kSizeClasses.size()>;

/// Names the heap that a page belongs to. A private pool's is its number in the C ABI.
using HeapId = std::uint64_t;
constexpr HeapId kMainHeap = 0;
constexpr HeapId kOwnPagesHeap = ~HeapId{0};
constexpr HeapId kFittedHeap = kOwnPagesHeap - 1;
using PageId = std::uint32_t;
constexpr PageId kNoPage = std::numeric_limits<PageId>::max();

enum class Residence : std::uint8_t {
  kMapped,     ///< Device memory with a handle, which can be mapped at any addresses.
  kSegment,    ///< Device memory that came with addresses of its own.
  kSupplied,   ///< A segment from a private pool's own allocator.
  kSpilled,    ///< Host memory that is mapped in place of the device's, for want of room.
  kOffloaded,  ///< The same because the program has asked for it.
  kPaused,     ///< No memory, and mapped nowhere. Its addresses are kept for it.
};
constexpr bool is_held(Residence residence) { return residence < Residence::kSpilled; }
constexpr bool is_on_host(Residence residence) {
  return residence == Residence::kSpilled || residence == Residence::kOffloaded;
}

struct View;

/// One piece of physical memory: the unit of growing, shrinking and sharing.
struct Page {
  struct Alias {
    View* view;
    std::size_t slot;
  };

  Range home;
  PageHandle handle{};  ///< Of a segment, its address.
  std::uint64_t serial = 0;
  HeapId heap = 0;
  SizeClass size_class = kSmall;
  Residence residence = Residence::kMapped;
  bool is_lone = false;  ///< It has the size of its one block.
  /// From the start of a pause to the end of its resume. No new block may lie on it.
  bool is_frozen = false;
  bool is_registered = false;  ///< A peer or a network card may reach it, so no pause moves it.
  bool is_exported = false;    ///< Others may have its memory, so only a pause moves it.
  int pins = 0;  ///< Transfers, and views over it that are being mapped. It stays meanwhile.
  std::vector<Alias> aliases;
  PageCopy copy;  ///< Of a paused page's contents, unless they were discarded.
};

/// Whether other memory may take the place of this page of the device's.
inline bool can_move(const Page& page) {
  return page.residence == Residence::kMapped && !page.is_frozen && page.pins == 0 &&
         !page.is_registered && !page.is_exported;
}

/// More addresses for pages that also stay mapped at home. A view owns no memory: whoever holds a
/// page's bytes at home may use them through it. Views outlive their blocks, so a repeating job
/// stops calling the driver.
struct View {
  Range addresses;
  std::vector<PageId> pages;  ///< kNoPage where a page was given back.
  int pins = 0;               ///< Its blocks, and removals that are unmapping part of it.
  Epoch freed = 0;            ///< Of its last block.
  std::uint64_t last_use = 0;
};

/// Memory that a source has made: pages of one size, one after another.
struct Supply {
  Range region;  ///< Newly reserved addresses that it begins in, if any.
  Address begin = 0;
  Bytes page_size = 0;
  Residence residence = Residence::kMapped;
  std::vector<PageHandle> handles;  ///< Empty if there was no room.
  Bytes device_room = 0;            ///< In that case, the most that there is.
  bool is_lone = false;
  Bytes on_host = 0;  ///< That much at its end is spilled.
};

/// A page whose memory is being exchanged, as the driver's calls need it.
struct Transfer {
  PageId page = kNoPage;
  Bytes size = 0;
  std::vector<Address> places;  ///< Its home, and then its aliases.
  PageHandle handle{};
  bool is_lone = false;
  PageCopy copy;
};

/// Large pages, and the small ones that are to take the place of their live parts.
struct Split {
  std::vector<Transfer> large;
  std::vector<Transfer> small;
  Residence residence = Residence::kMapped;  ///< Of the large ones, until it is done.
  bool is_done = false;
};

/// What has left the page table, and is still to be undone at the driver, in this order.
struct Removal {
  std::vector<Range> aliases;
  std::vector<Range> views;
  std::vector<Page> pages;
  std::vector<View*> pinned;
};

}  // namespace millpond::core
