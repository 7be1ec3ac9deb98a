#include "intercept/ipc.hpp"

#include <bit>

#include "intercept/gpus.hpp"
#include "intercept/ranges.hpp"
#include "share/peer.hpp"
#include "share/sender.hpp"

namespace millpond::intercept {
namespace {

using core::RangeHandle;
using core::Sender;

/// Handles of different lengths may open at one address, and a close does not say which it means.
/// So all stay until the last close.
class OpenRanges {
 public:
  cu::Pointer add(core::Array::Ref array) {
    const cu::Pointer pointer = array->layout().data();
    const std::lock_guard guard(mutex_);
    Opens& opens = by_pointer_[pointer];
    opens.by_size.try_emplace(array->layout().bytes(), std::move(array));
    ++opens.count;
    return pointer;
  }

  /// False if the pointer is not one of these.
  bool close(cu::Pointer pointer) {
    Opens ended;  // Letting go takes a pool's lock.
    const std::lock_guard guard(mutex_);
    const auto found = by_pointer_.find(pointer);
    if (found == by_pointer_.end()) return false;
    if (--found->second.count == 0) ended = std::move(by_pointer_.extract(found).mapped());
    return true;
  }

 private:
  struct Opens {
    std::size_t count = 0;
    std::map<core::Bytes, core::Array::Ref> by_size;
  };

  std::mutex mutex_;
  std::map<cu::Pointer, Opens> by_pointer_;
};

OpenRanges& open_ranges() { return core::of_this_process<OpenRanges>(); }

}  // namespace

cu::Result get_ipc_handle(const Call& call, cu::IpcHandle* handle, cu::Pointer pointer) {
  const std::optional<PooledAllocation> found = allocation_at(pointer);
  if (!found || handle == nullptr) return call.forward();
  const bool is_named = attempt([&] {
    Sender& sender = Sender::get();
    *handle = std::bit_cast<cu::IpcHandle>(
        sender.offers().name_range(found->gpu, found->range, sender.name()));
  });
  return is_named ? cu::kSuccess : cu::kInvalidValue;
}

cu::Result open_ipc_handle(const Call& call, cu::Pointer* pointer, cu::IpcHandle handle) {
  const auto ours = std::bit_cast<RangeHandle>(handle);
  if (ours.magic != RangeHandle::kMagic) return call.forward();
  if (pointer == nullptr) return cu::kInvalidValue;
  if (ours.version != core::Handle::kVersion) return cu::kInvalidHandle;
  const Sender* own = Sender::existing();
  int gpu = 0;
  if ((own != nullptr && own->name() == ours.sender) ||
      !attempt([&] { gpu = current_context().gpu; })) {
    return cu::kInvalidContext;
  }
  const bool is_open = attempt([&] { *pointer = open_ranges().add(core::Peer::open(ours, gpu)); });
  return is_open ? cu::kSuccess : cu::kInvalidHandle;
}

cu::Result close_ipc_handle(const Call& call, cu::Pointer pointer) {
  return open_ranges().close(pointer) ? cu::kSuccess : call.forward();
}

}  // namespace millpond::intercept
