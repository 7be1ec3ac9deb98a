#include "exchange/copy.hpp"

#include "base/blocking.hpp"
#include "pool/across_devices.hpp"

namespace millpond::core {
namespace {

Array::Ref empty_like(const Layout& model, int device, StreamHandle stream) {
  millpond_dl_tensor tensor = model.tensor();
  tensor.data = nullptr;
  tensor.strides = nullptr;
  tensor.device = dl_device_of(device);
  return Array::empty({tensor, model.flags() & MILLPOND_DL_SUBBYTE_PADDED}, stream);
}

void transfer(int device, StreamHandle stream, const Array& target, const Array& source) {
  const BlockingScope blocking;  // The driver stages copies of pageable memory on this thread.
  Pool& pool = Process::get().pool(device);
  const std::array accesses{Access{target.layout().data()},
                            Access{.address = source.layout().data(), .may_write = false}};
  const Submission submission{stream, accesses};
  const SubmissionGate::Passage passage(pool.gpus().submission_gate());
  const Spilling::Submitting submitting(pool.spilling(), submission);
  pool.device().gather(stream, target.layout().data(), source.layout().elements());
}

Array::Ref unchecked_copy_of(Array& source, int device, StreamHandle stream) {
  constexpr StreamHandle kLegacy = StreamHandle::kLegacy;
  const Layout& layout = source.layout();
  if (!layout.device()) {
    fail(MILLPOND_UNREPRESENTABLE, "an array on DLPack device type ", layout.tensor().device.type,
         " cannot be copied");
  }
  const int from = *layout.device();
  if (from != device && layout.bytes() > 0 && layout.elements().rank > 0) {
    return unchecked_copy_of(*unchecked_copy_of(source, from, kLegacy), device, stream);
  }
  Array::Ref copy = empty_like(layout, device, stream);
  if (layout.bytes() == 0) return copy;

  Process& process = Process::get();
  source.hand_over(from == device ? stream : kLegacy);
  if (from == device) {
    transfer(device, stream, *copy, source);
  } else if (device == MILLPOND_HOST) {
    process.pool(device).handover().synchronize(stream);
    transfer(from, kLegacy, *copy, source);
    process.pool(from).handover().synchronize(kLegacy);
  } else if (from == MILLPOND_HOST) {
    transfer(device, stream, *copy, source);
    process.pool(device).handover().synchronize(stream);
  } else {
    wait_across(device, stream, from, kLegacy);
    transfer(device, stream, *copy, source);
    wait_across(from, kLegacy, device, stream);  // The source must outlast the copy.
  }
  return copy;
}

}  // namespace

Array::Ref copy_of(Array& source, int device, StreamHandle stream) {
  Array::Ref copy = unchecked_copy_of(source, device, stream);
  source.check_sender();
  return copy;
}

}  // namespace millpond::core
