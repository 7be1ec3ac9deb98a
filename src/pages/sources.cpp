#include "pages/sources.hpp"

#include <sys/resource.h>

#include "base/error.hpp"
#include "device/port.hpp"

namespace millpond::core {
namespace {

/// Empty if the process has no such range of addresses left.
Range try_to_reserve(Device& device, Bytes size, Bytes alignment) {
  try {
    return {device.reserve(size, alignment), size};
  } catch (const Error& error) {
    if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
    return {};
  }
}

/// Whether `ulimit -v` is so low that full-sized regions and views could starve the program.
bool has_address_limit(Bytes capacity) {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur / 16 < capacity;
}

class ForeignSource final : public PageSource {
 public:
  explicit ForeignSource(const millpond_segment_source& functions) : functions_(functions) {}
  ~ForeignSource() override { functions_.done(functions_.argument); }
  ForeignSource(const ForeignSource&) = delete;
  ForeignSource& operator=(const ForeignSource&) = delete;

  [[nodiscard]] Traits traits() const override {
    return {.synchronizes = true, .is_foreign = true};
  }
  Supply supply(const Growth& growth) override {
    const auto at =
        reinterpret_cast<Address>(functions_.allocate(functions_.argument, growth.size));
    if (at == 0) return {};
    return {{at, growth.size}, at, growth.size, Residence::kSupplied, {PageHandle{at}}};
  }
  void take_back(std::span<const Page> pages) noexcept override {
    for (const Page& page : pages) {
      functions_.free(functions_.argument, reinterpret_cast<void*>(page.handle), page.home.size);
    }
  }

 private:
  const millpond_segment_source functions_;
};

}  // namespace

PageSource::Traits DevicePages::traits() const {
  return {.is_paged = maps() && kind_ != kLone,
          .synchronizes = !maps(),
          .has_few_addresses = has_few_addresses_};
}

Supply DevicePages::supply(const Growth& growth) {
  if (growth.on_host == 0 && growth.size >= tuning_.ask_device_from &&
      growth.size > growth.page_size && device_.traits().knows_free_memory) {
    const Bytes room = device_.free_memory();
    if (room < growth.size) return {.device_room = room};
  }
  Supply supply;
  if (maps()) {
    map_pages(growth, supply);
  } else if (const auto at = device_.allocate_segment(growth.size)) {
    supply = {{*at, growth.size}, *at, growth.size, Residence::kSegment, {PageHandle{*at}}};
  }
  if (supply.handles.empty()) supply = {.device_room = growth.size - 1};
  return supply;
}

void DevicePages::map_pages(const Growth& growth, Supply& supply) {
  if (growth.at == 0 && (supply.region = reserve(growth)).size == 0) return;
  supply.begin = growth.at != 0 ? growth.at : supply.region.begin;
  supply.is_lone = kind_ == kLone;
  supply.page_size = supply.is_lone ? growth.size : growth.page_size;
  supply.on_host = growth.on_host;
  const auto undo = [&] {
    for (const PageHandle page : std::exchange(supply.handles, {})) {
      device_.destroy_page(page, supply.page_size);
    }
    if (supply.region.size > 0) unreserve(supply.region);
  };
  try {
    for (Bytes made = 0; made < growth.size - growth.on_host; made += supply.page_size) {
      const auto page = kind_ == kLone ? device_.port().create_lone_page(supply.page_size)
                                       : device_.create_page(supply.page_size);
      if (!page) return undo();
      supply.handles.push_back(*page);
    }
    if (growth.on_host > 0) {
      const std::vector<Bytes> sizes(growth.on_host / supply.page_size, supply.page_size);
      const std::vector<PageHandle> on_host = host_pages_.take(sizes);
      if (on_host.empty()) return undo();
      supply.handles.insert(supply.handles.end(), on_host.begin(), on_host.end());
    }
    device_.map(supply.begin, supply.handles, supply.page_size);
  } catch (const Error& error) {
    undo();
    if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
  }
}

Range DevicePages::reserve(const Growth& growth) {
  const Bytes page = growth.page_size;
  const auto up_to = [&](Bytes most) {
    const Bytes size = std::max(growth.size, round_up(std::min(growth.region, most), page));
    return try_to_reserve(device_, size, page % kLargePage == 0 ? kLargePage : kSmallPage);
  };
  Range region;
  if (!has_few_addresses_ && !has_address_limit(device_.traits().capacity)) {
    const Bytes most = std::max(tuning_.most_addresses,
                                tuning_.most_cards_of_addresses * device_.traits().capacity);
    region = up_to(reserved_ < most ? kUnlimited : 8 * growth.size);
  }
  if (region.size == 0) {
    has_few_addresses_ = true;
    region = up_to(tuning_.scarce_region);
  }
  if (region.size == 0) region = up_to(0);
  reserved_ += region.size;
  return region;
}

void DevicePages::take_back(std::span<const Page> pages) noexcept {
  const auto is_mapped = [](const Page& page) {
    return page.residence == Residence::kMapped || is_on_host(page.residence);
  };
  std::vector<Range> mappings;
  for (const Page& page : pages) {
    if (is_mapped(page)) mappings.push_back(page.home);
  }
  unmap_all(device_, std::move(mappings));
  for (const Page& page : pages) {
    if (is_on_host(page.residence)) {
      host_pages_.give_back(page.handle, page.home.size);
    } else if (is_mapped(page)) {
      device_.destroy_page(page.handle, page.home.size);
    } else if (page.residence == Residence::kSegment) {
      device_.free_segment(page.home);
    }
  }
}

void DevicePages::unreserve(Range region) noexcept {
  if (!maps()) return;
  device_.unreserve(region);
  reserved_ -= region.size;
}

std::shared_ptr<PageSource> make_foreign_source(const millpond_segment_source& functions) {
  return std::make_shared<ForeignSource>(functions);
}

Range map_view(Device& device, std::span<const PageHandle> pages, Bytes page_size) {
  const Range addresses = try_to_reserve(device, pages.size() * page_size, page_size);
  if (addresses.size == 0) return {};
  try {
    device.map(addresses.begin, pages, page_size);
    return addresses;
  } catch (const Error& error) {
    device.unreserve(addresses);
    if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
    return {};
  }
}

void unmap_all(Device& device, std::vector<Range> mappings) noexcept {
  std::ranges::sort(mappings, {}, &Range::begin);
  for (auto mapping = mappings.begin(); mapping != mappings.end();) {
    Range stretch = *mapping;
    while (++mapping != mappings.end() && mapping->begin == stretch.end()) {
      stretch.size += mapping->size;
    }
    device.unmap(stretch);
  }
}

void unmap_views(Device& device, const Removal& removal) noexcept {
  unmap_all(device, removal.aliases);
  for (const Range& view : removal.views) device.unreserve(view);
}

}  // namespace millpond::core
