#include "intercept/contexts.hpp"

#include "intercept/memory.hpp"
#include "intercept/room.hpp"
#include "intercept/serving.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"

namespace millpond::intercept {

cu::Result destroy_context(const Call& call, cu::Context context) {
  const cu::Result result = call.forward();
  // The driver refuses to destroy a primary context, and then nothing has ended.
  if (result != cu::kSuccess) return result;
  forget_code();
  attempt([&] { forget_streams_of(context); });
  outside().remove_all_of(context);
  return result;
}

cu::Result reset_primary_context(const Call& call, int gpu) {
  cu::Context context = nullptr;
  if (is_in_force()) attempt([&] { context = primary_context(gpu); });
  if (context == nullptr) return call.forward();
  forget_code();
  attempt([&] {
    forget_streams_of(context);
    prepare_for_reset(gpu);
  });
  outside().remove_all_of(context);
  return call.forward();
}

}  // namespace millpond::intercept
