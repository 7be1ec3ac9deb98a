#pragma once

#include <filesystem>
#include <functional>
#include <variant>

#include "base/thread_safety.hpp"
#include "pages/host_pages.hpp"
#include "pages/page.hpp"

/// Moving pages off the device and back, at the addresses that they have. No work may be left on
/// them, and no stream may be capturing.
namespace millpond::core {

/// Where the pages' contents are kept: nowhere, in host memory, or in a file in this folder.
using Backup = std::variant<std::monostate, CopyStore*, std::filesystem::path>;

Bytes bytes_of(std::span<const Transfer> pages);
using OnSaved = std::function<void(std::span<const Transfer>)>;
/// Fills each page's `copy`, unless there is to be none. Once all have room, `on_saved` gets them
/// in order, a batch at a time, while the later ones are still being copied.
void save_pages(Device& device, std::span<Transfer> pages, const Backup& backup,
                const OnSaved& on_saved) WITHOUT_LOCK;
/// Unmaps them everywhere, and gives their memory back.
void drop_pages(Device& device, std::span<const Transfer> pages) noexcept WITHOUT_LOCK;

enum class Side : bool { kDevice, kHost };
/// Maps new handles of that side, and fills them from their copies. False if that side is full.
/// Then, or if it throws, they are all dropped.
bool restore_pages(Device& device, HostPageStore& host_pages, std::span<Transfer> pages,
                   Side to) WITHOUT_LOCK;

/// Puts pages of that side, with the same contents, in the place of the other side's: all or none.
/// Returns the time that the copies took, or nothing if that side is full.
std::optional<Time> exchange_pages(Device& device, HostPageStore& host_pages,
                                   std::span<Transfer> pages, Side to) WITHOUT_LOCK;

/// Puts small pages in the place of large ones, one split after another until one has no room. The
/// device may hold `room` more meanwhile. Where both kinds do not fit at once, the large ones first
/// go to the host, and stay there if that split then fails. `splits` is right also if it throws.
void split_pages(Device& device, HostPageStore& host_pages, std::span<Split> splits,
                 Bytes room) WITHOUT_LOCK;

}  // namespace millpond::core
