#pragma once

#include "intercept/call.hpp"
#include "intercept/gpus.hpp"

/// Tells the pools of every stream of a primary or a green context, and of every capture.
namespace millpond::intercept {

inline core::StreamHandle handle_of(cu::Stream stream) {
  return core::StreamHandle{reinterpret_cast<std::uintptr_t>(stream)};
}

cu::Result create_stream(const Call& call, cu::Stream* stream, unsigned flags);
cu::Result create_green_stream(const Call& call, cu::Stream* stream, cu::GreenContext green);
cu::Result create_green_context(const Call& call, cu::GreenContext* green, void* resources,
                                int gpu);
cu::Result destroy_green_context(const Call& call, cu::GreenContext green);
cu::Result destroy_stream(const Call& call, cu::Stream stream);
cu::Result begin_capture(const Call& call, cu::Stream stream);
cu::Result end_capture(const Call& call, cu::Stream stream);

/// Only `library` will know the handles of the streams that this file makes.
void claim_streams(const std::string& file_name, core::Library library);

/// This thread has used its per-thread stream on the GPU, so the pool will hear of its end.
void watch_per_thread_stream(int gpu);

/// Lets go of the streams and captures of a context that is about to end.
void forget_streams_of(cu::Context context);

/// The stream's own context if the tap has registered it, and otherwise the current one.
Context context_of(cu::Stream stream);
/// Also true of a capture that has failed, and of the legacy stream while a capture forbids its
/// use.
bool is_capturing(cu::Stream stream);

}  // namespace millpond::intercept
