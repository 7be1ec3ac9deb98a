#include "share/mappings.hpp"

#include <unordered_set>

namespace millpond::core {
namespace {

/// A window begins and ends on multiples of this. An array that crosses its end gets another.
constexpr Bytes kWindowStep = kGiB;
/// A sender that stitches shows one page at ever new addresses. Past this many mappings, those that
/// are unused go.
constexpr std::size_t kMappingsPerPage = 4;
constexpr std::size_t kSpareMappings = 256;

}  // namespace

bool Mappings::Window::suits(const Pool& of, const PageList& list) const {
  const Range range = list.range();
  if (pool != &of || page_size != list.header.page_size ||
      is_segment != (list.header.is_segment != 0) || range.begin < mirrored.begin ||
      range.end() > mirrored.end()) {
    return false;
  }
  if (is_segment) return !pages.empty() && pages.begin()->second.serial == list.serials.front();
  for (auto page = pages.upper_bound(range.begin - page_size);
       page != pages.end() && page->first < range.end(); ++page) {
    const Bytes offset = page->first - range.begin;
    if (page->first < range.begin || offset % page_size != 0 ||
        page->second.serial != list.serials[offset / page_size]) {
      return false;
    }
  }
  return true;
}

Mappings::Use Mappings::acquire(Pool& pool, const PageList& pages, const Fetch& fetch) {
  const auto found =
      std::ranges::find_if(windows_, [&](const Window& each) { return each.suits(pool, pages); });
  Window& window = found != windows_.end() ? *found : add_window(pool, pages, fetch);
  map_missing(window, pages, fetch);
  const Range range = pages.range();
  for (Address at = range.begin; at < range.end(); at += window.page_size) {
    ++window.pages.at(at).uses;
  }
  if (mappings_ > kMappingsPerPage * mappings_of_page_.size() + kSpareMappings) {
    for (Window& each : windows_) {
      for (auto& [theirs, page] : each.pages) page.is_recalled |= page.uses == 0;
    }
    may_unmap_ = true;
  }
  return {&window, range, window.here(range.begin)};
}

Mappings::Window& Mappings::add_window(Pool& pool, const PageList& pages, const Fetch& fetch) {
  Device& device = pool.device();
  const Range range = pages.range();
  Window window{&pool, range, pages.header.page_size, pages.header.is_segment != 0};
  if (window.is_segment) {
    window.begin = device.port().open_segment(fetch(0, 1).front());
    note_mapped(window, range.begin, pages.serials.front());
  } else {
    const Address begin = round_down(range.begin, kWindowStep);
    const Range wide{begin, round_up(range.end(), kWindowStep) - begin};
    try {
      window.begin = device.reserve(wide.size, kSmallPage);
      window.mirrored = wide;
    } catch (const Error&) {
      window.begin = device.reserve(range.size, kSmallPage);  // Addresses may be rationed.
    }
  }
  may_unmap_ = true;  // If mapping fails, the new window stays empty and must go.
  return windows_.emplace_back(std::move(window));
}

void Mappings::map_missing(Window& window, const PageList& pages, const Fetch& fetch) {
  const auto address_of = [&](std::size_t index) {
    return pages.header.begin + index * window.page_size;
  };
  for (std::size_t first = 0; first < pages.serials.size();) {
    const auto next_mapped = window.pages.lower_bound(address_of(first));
    const Address gap_end = std::min(
        next_mapped != window.pages.end() ? next_mapped->first : ~Address{0}, pages.range().end());
    const std::size_t missing = (gap_end - address_of(first)) / window.page_size;
    if (missing == 0) {
      ++first;
      continue;
    }
    const std::vector<Ticket> tickets = fetch(first, missing);
    window.pool->device().port().map_tickets(window.here(address_of(first)), tickets,
                                             window.page_size);
    for (const std::size_t end = first + tickets.size(); first < end; ++first) {
      note_mapped(window, address_of(first), pages.serials[first]);
    }
  }
}

void Mappings::note_mapped(Window& window, Address theirs, std::uint64_t serial) {
  window.pages[theirs] = {serial};
  ++mappings_of_page_[serial];
  ++mappings_;
}

void Mappings::release(const Use& use) {
  for (Address at = use.pages.begin; at < use.pages.end(); at += use.window->page_size) {
    Page& page = use.window->pages.at(at);
    --page.uses;
    may_unmap_ |= page.is_recalled;
  }
}

void Mappings::recall(std::span<const std::uint64_t> serials) {
  const std::unordered_set<std::uint64_t> recalled(serials.begin(), serials.end());
  for (Window& window : windows_) {
    for (auto& [theirs, page] : window.pages) page.is_recalled |= recalled.contains(page.serial);
  }
  may_unmap_ = true;
}

void Mappings::recall_all() {
  for (Window& window : windows_) {
    for (auto& [theirs, page] : window.pages) page.is_recalled = true;
  }
  may_unmap_ = true;
}

void Mappings::unmap_recalled() {
  if (!std::exchange(may_unmap_, false)) return;
  windows_.remove_if([&](Window& window) {
    std::erase_if(window.pages, [&](const auto& entry) {
      if (!entry.second.is_recalled || entry.second.uses > 0) return false;
      // Closing a segment may synchronise the device, which ruins a capture.
      const CapturePass pass = window.is_segment ? window.pool->gate().try_to_pass() : nullptr;
      if (window.is_segment && !pass) {
        may_unmap_ = true;
        return false;
      }
      unmap(window, entry.first, entry.second);
      return true;
    });
    if (!window.pages.empty()) return false;
    if (!window.is_segment) window.pool->device().unreserve({window.begin, window.mirrored.size});
    return true;
  });
}

void Mappings::unmap(Window& window, Address theirs, const Page& page) {
  Device& device = window.pool->device();
  if (window.is_segment) {
    device.port().close_segment(window.begin);
  } else {
    device.unmap({window.here(theirs), window.page_size});
  }
  --mappings_;
  if (--mappings_of_page_[page.serial] == 0) mappings_of_page_.erase(page.serial);
}

}  // namespace millpond::core
