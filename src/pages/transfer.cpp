#include "pages/transfer.hpp"

#include <deque>
#include <numeric>

#include "base/error.hpp"
#include "base/scope_exit.hpp"
#include "device/marker.hpp"
#include "device/port.hpp"
#include "pages/scratch_file.hpp"
#include "pages/sources.hpp"

namespace millpond::core {
namespace {

/// A stream for copies, none of which outlasts it.
class Copier {
 public:
  explicit Copier(Device& device) : Copier(device, stream_on(device)) {}
  /// The stream becomes its own.
  Copier(Device& device, StreamHandle stream) : device_(device), stream_(stream) {}
  ~Copier() {
    finish_after_error();
    if (stream_ != StreamHandle::kLegacy) device_.destroy_stream(stream_);
  }
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  void copy(Address to, Address from, Bytes size) {
    is_busy_ = true;
    device_.gather(stream_, to, {.from = from, .item = size});
  }
  [[nodiscard]] StreamHandle stream() const { return stream_; }
  void finish() {
    device_.synchronize(Marker(device_, stream_).event());
    is_busy_ = false;
  }
  void finish_after_error() noexcept {
    try {
      if (is_busy_) finish();
    } catch (const Error&) {
      is_busy_ = false;  // The first error is on its way to the caller.
    }
  }

 private:
  /// A new stream takes memory, which a full card lacks. The legacy one will do then, since no
  /// capture runs during a move.
  static StreamHandle stream_on(Device& device) {
    try {
      return device.create_stream();
    } catch (const Error& error) {
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
      return StreamHandle::kLegacy;
    }
  }

  Device& device_;
  const StreamHandle stream_;
  bool is_busy_ = false;
};

Address copy_of(const Transfer& page) { return reinterpret_cast<Address>(page.copy.get()); }

void destroy_all(Device& device, std::span<const Transfer> pages) noexcept {
  for (const Transfer& page : pages) device.destroy_page(page.handle, page.size);
}

bool create_page(Device& device, Transfer& page) {
  const auto handle =
      page.is_lone ? device.port().create_lone_page(page.size) : device.create_page(page.size);
  if (handle) page.handle = *handle;
  return handle.has_value();
}

void save_to_host(Device& device, std::span<Transfer> pages, CopyStore& store,
                  const OnSaved& on_saved) {
  constexpr std::size_t kBatch = 16;
  std::deque<Marker> batches;
  std::vector<Bytes> sizes;
  for (const Transfer& page : pages) sizes.push_back(page.size);
  Copier copier(device);
  // Each is copied while the host memory for those after it is being made.
  store.allocate_copies(sizes, device, [&](std::size_t index, PageCopy copy) {
    Transfer& page = pages[index];
    page.copy = std::move(copy);
    copier.copy(copy_of(page), page.places.front(), page.size);
    if (index % kBatch == kBatch - 1) batches.emplace_back(device, copier.stream());
  });
  for (const Marker& batch : batches) {
    device.synchronize(batch.event());
    on_saved(pages.first(kBatch));
    pages = pages.subspan(kBatch);
  }
  copier.finish();
  on_saved(pages);
}

/// The file lasts as long as any of the copies in it.
void save_to_disk(Device& device, std::span<Transfer> pages, const std::filesystem::path& folder) {
  const auto file = std::make_shared<ScratchFile>(folder, bytes_of(pages));
  std::byte* next = file->data();
  Copier copier(device);
  for (Transfer& page : pages) {
    page.copy = {file, std::exchange(next, next + page.size)};
    copier.copy(copy_of(page), page.places.front(), page.size);
  }
  copier.finish();
  file->evict();
}

/// Gives each a new handle, all or none.
bool create_pages(Device& device, HostPageStore& host_pages, std::span<Transfer> pages, Side side) {
  std::size_t made = 0;
  if (side == Side::kHost) {
    std::vector<Bytes> sizes;
    for (const Transfer& page : pages) sizes.push_back(page.size);
    for (const PageHandle handle : host_pages.take(sizes)) pages[made++].handle = handle;
    return made == pages.size();
  }
  try {
    while (made < pages.size() && create_page(device, pages[made])) ++made;
  } catch (const Error&) {
    destroy_all(device, pages.first(made));
    throw;
  }
  if (made < pages.size()) destroy_all(device, pages.first(made));
  return made == pages.size();
}

void unmap_everywhere(Device& device, std::span<const Transfer> pages) noexcept {
  std::vector<Range> mappings;
  for (const Transfer& page : pages) {
    for (const Address place : page.places) mappings.push_back({place, page.size});
  }
  unmap_all(device, std::move(mappings));
}

/// All or none.
void map_everywhere(Device& device, std::span<const Transfer> pages) {
  std::vector<Range> mappings;
  try {
    for (const Transfer& page : pages) {
      for (const Address place : page.places) {
        device.map(place, {&page.handle, 1}, page.size);
        mappings.push_back({place, page.size});
      }
    }
  } catch (const Error&) {
    unmap_all(device, std::move(mappings));
    throw;
  }
}

/// Undoes an unmapping. A caller must not take its failure for a mere lack of room.
void map_again(Device& device, std::span<const Transfer> pages) {
  try {
    map_everywhere(device, pages);
  } catch (const Error& error) {
    fail(MILLPOND_DEVICE_ERROR, "live memory could not be mapped again: ", error.what());
  }
}

/// Fills new pages from those that lie at their places. They are mapped elsewhere meanwhile.
/// With no `copier`, it makes one once they are mapped.
Time copy_to_twins(Device& device, std::vector<Transfer> twins, std::optional<Copier>& copier) {
  const Range addresses{device.reserve(bytes_of(twins), kSmallPage), bytes_of(twins)};
  const ScopeExit reserved([&] { device.unreserve(addresses); });
  std::vector<Address> homes;
  for (Address next = addresses.begin; Transfer & twin : twins) {
    homes.push_back(twin.places.front());
    twin.places = {std::exchange(next, next + twin.size)};
  }
  map_everywhere(device, twins);
  const ScopeExit mapped([&] {
    if (copier) copier->finish_after_error();
    device.unmap(addresses);
  });
  const Time start = device.now();
  if (!copier) copier.emplace(device);
  for (std::size_t index = 0; index < twins.size(); ++index) {
    copier->copy(twins[index].places.front(), homes[index], twins[index].size);
  }
  copier->finish();
  return device.now() - start;
}

struct PagesOfSide {
  std::span<Transfer> pages;
  Side side;
};

/// Makes the fresh pages, fills them from what lies at their homes, and maps them there in place of
/// the old ones: all or none. Returns the time that the copies took, or nothing for want of room.
std::optional<Time> replace_pages(Device& device, HostPageStore& host_pages, PagesOfSide old,
                                  PagesOfSide fresh, std::optional<Copier>& copier) {
  if (!create_pages(device, host_pages, fresh.pages, fresh.side)) return {};
  const auto release = [&](PagesOfSide unused) {
    if (unused.side == Side::kDevice) return destroy_all(device, unused.pages);
    for (const Transfer& page : unused.pages) host_pages.give_back(page.handle, page.size);
  };
  Time copying{};
  bool are_unmapped = false;
  try {
    copying = copy_to_twins(device, {fresh.pages.begin(), fresh.pages.end()}, copier);
    unmap_everywhere(device, old.pages);
    are_unmapped = true;
    map_everywhere(device, fresh.pages);
  } catch (const Error&) {
    release(fresh);
    if (are_unmapped) map_again(device, old.pages);
    throw;
  }
  release(old);
  return copying;
}

std::optional<Time> replace_by_twins(Device& device, HostPageStore& host_pages,
                                     std::span<Transfer> pages, Side to,
                                     std::optional<Copier>& copier) {
  std::vector<Transfer> fresh(pages.begin(), pages.end());
  const Side from = to == Side::kHost ? Side::kDevice : Side::kHost;
  const std::optional<Time> copying =
      replace_pages(device, host_pages, {pages, from}, {fresh, to}, copier);
  if (copying) std::ranges::move(fresh, pages.begin());
  return copying;
}

}  // namespace

Bytes bytes_of(std::span<const Transfer> pages) {
  return std::transform_reduce(pages.begin(), pages.end(), Bytes{0}, std::plus{},
                               std::mem_fn(&Transfer::size));
}

void save_pages(Device& device, std::span<Transfer> pages, const Backup& backup,
                const OnSaved& on_saved) {
  if (const auto* store = std::get_if<CopyStore*>(&backup)) {
    return save_to_host(device, pages, **store, on_saved);
  }
  if (const auto* folder = std::get_if<std::filesystem::path>(&backup)) {
    save_to_disk(device, pages, *folder);
  }
  on_saved(pages);
}

void drop_pages(Device& device, std::span<const Transfer> pages) noexcept {
  unmap_everywhere(device, pages);
  destroy_all(device, pages);
}

bool restore_pages(Device& device, HostPageStore& host_pages, std::span<Transfer> pages, Side to) {
  if (to == Side::kHost && !create_pages(device, host_pages, pages, to)) return false;
  std::size_t made = to == Side::kHost ? pages.size() : 0;
  std::vector<Range> mappings;
  const auto undo = [&] {
    unmap_all(device, std::move(mappings));
    destroy_all(device, pages.first(made));
  };
  try {
    Copier copier(device);
    // Each is made and mapped while those before it are being copied.
    for (Transfer& page : pages) {
      if (to == Side::kDevice) {
        if (!create_page(device, page)) break;
        ++made;
      }
      for (const Address place : page.places) {
        device.map(place, {&page.handle, 1}, page.size);
        mappings.push_back({place, page.size});
      }
      if (page.copy) copier.copy(page.places.front(), copy_of(page), page.size);
    }
    copier.finish();
  } catch (const Error&) {
    undo();
    throw;
  }
  if (made < pages.size()) undo();
  return made == pages.size();
}

std::optional<Time> exchange_pages(Device& device, HostPageStore& host_pages,
                                   std::span<Transfer> pages, Side to) {
  std::optional<Copier> copier;
  return replace_by_twins(device, host_pages, pages, to, copier);
}

void split_pages(Device& device, HostPageStore& host_pages, std::span<Split> splits, Bytes room) {
  const ScopeExit spare([&] { host_pages.release_all(); });
  // Never the legacy stream: other threads can still make that wait for a host function or an
  // event.
  std::optional<Copier> copier(std::in_place, device, device.create_stream());
  const auto replace = [&](Split& split, Side from) {
    return replace_pages(device, host_pages, {split.large, from}, {split.small, Side::kDevice},
                         copier)
        .has_value();
  };
  for (Split& split : splits) {
    try {
      split.is_done = bytes_of(split.small) <= room && replace(split, Side::kDevice);
    } catch (const Error& error) {
      // The small pages may have taken what the driver needs to map or to copy.
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
    }
    if (!split.is_done && replace_by_twins(device, host_pages, split.large, Side::kHost, copier)) {
      split.residence = Residence::kSpilled;
      split.is_done = replace(split, Side::kHost);
    }
    if (!split.is_done) return;
    room += bytes_of(split.large) - bytes_of(split.small);
  }
}

}  // namespace millpond::core
