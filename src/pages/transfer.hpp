#pragma once

#include "base/thread_safety.hpp"
#include "pages/page.hpp"

/// Moving pages off the device and back, at the addresses that they have. No work may be left on
/// them, and no stream may be capturing.
namespace millpond::core {

/// Fills each page's `copy`.
void save_pages(Device& device, std::span<Transfer> pages, PinnedPool& pinned) WITHOUT_LOCK;
/// Unmaps them everywhere, and gives their memory back.
void drop_pages(Device& device, std::span<const Transfer> pages) noexcept WITHOUT_LOCK;

/// Gives each a new handle, all or none. False if the device is full.
bool create_pages(Device& device, std::span<Transfer> pages) WITHOUT_LOCK;
/// Maps the new handles, and fills them from their copies. If it throws, they are all dropped.
void restore_pages(Device& device, std::span<const Transfer> pages) WITHOUT_LOCK;

}  // namespace millpond::core
