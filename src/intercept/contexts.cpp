#include "intercept/contexts.hpp"

#include "intercept/memory.hpp"
#include "intercept/serving.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"

namespace millpond::intercept {

cu::Result destroy_context(const Call& call, cu::Context context) {
  const cu::Result result = call.forward();
  if (result != cu::kSuccess) return result;  // As for a primary one.
  attempt([&] { forget_streams_of(context); });
  outside().remove_all_of(context);
  return result;
}

cu::Result reset_primary_context(const Call& call, int gpu) {
  cu::Context context = nullptr;
  if (is_in_force()) attempt([&] { context = primary_context(gpu); });
  if (context == nullptr) return call.forward();
  attempt([&] {
    forget_streams_of(context);
    prepare_for_reset(gpu);
  });
  outside().remove_all_of(context);
  return call.forward();
}

}  // namespace millpond::intercept
