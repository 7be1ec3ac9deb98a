#include "intercept/ipc.hpp"

#include <bit>

#include "intercept/allocations.hpp"
#include "intercept/open_ranges.hpp"
#include "share/peer.hpp"
#include "share/sender.hpp"

namespace millpond::intercept {
namespace {

using core::RangeHandle;
using core::Sender;

}  // namespace

cu::Result get_ipc_handle(const Call& call, cu::IpcHandle* handle, cu::Pointer pointer) {
  const std::optional<Allocation> found = allocation_at(call, pointer, Question::kHandle);
  if (!found || found->kind == Allocation::kOpened || handle == nullptr) return call.forward();
  const auto life =
      found->kind == Allocation::kHostPages ? RangeHandle::kWithPages : RangeHandle::kWithBlock;
  const bool is_named = attempt([&] {
    Sender& sender = Sender::get();
    *handle = std::bit_cast<cu::IpcHandle>(
        sender.offers().name_range(found->gpu, found->range, life, sender.name()));
  });
  return is_named ? cu::kSuccess : cu::kInvalidValue;
}

cu::Result open_ipc_handle(const Call& call, cu::Pointer* pointer, cu::IpcHandle handle) {
  const auto ours = std::bit_cast<RangeHandle>(handle);
  if (ours.magic != RangeHandle::kMagic) return call.forward();
  if (pointer == nullptr) return cu::kInvalidValue;
  if (ours.version != core::Handle::kVersion) return cu::kInvalidHandle;
  int gpu = 0;
  if (Sender::named(ours.sender) != nullptr || !attempt([&] { gpu = current_context().gpu; })) {
    return cu::kInvalidContext;
  }
  const bool is_open =
      attempt([&] { *pointer = OpenRanges::get().add(core::Peer::open(ours, gpu), gpu); });
  return is_open ? cu::kSuccess : cu::kInvalidHandle;
}

cu::Result close_ipc_handle(const Call& call, cu::Pointer pointer) {
  return OpenRanges::get().close(pointer) ? cu::kSuccess : call.forward();
}

}  // namespace millpond::intercept
