#include "machine.hpp"

#include <utility>

#include "base/text.hpp"
#include "base/this_thread.hpp"

namespace millpond::sim {

std::mutex& mutex() {
  static auto* const mutex = new std::mutex;
  return *mutex;
}

std::unique_ptr<Machine>& machine() {
  static auto* const machine = new std::unique_ptr(std::make_unique<Machine>(Options{}));
  return *machine;
}

std::vector<cu::Context>& context_stack() {
  thread_local std::vector<cu::Context> stack;
  return stack;
}

cu::CaptureMode& capture_mode() {
  thread_local cu::CaptureMode mode = cu::kGlobalMode;
  return mode;
}

std::atomic<bool>& has_started() {
  static std::atomic<bool> has_started = false;
  return has_started;
}

Machine::Machine(const Options& options) : options(options), random(options.seed) {
  for (int device = 0; device < kDevices; ++device) {
    contexts.at(device).legacy = {.id = ++last_stream_id, .device = device};
  }
}

int Machine::current_device() {
  if (context_stack().empty()) reject(cu::kInvalidContext, "no context is current");
  const auto context = reinterpret_cast<std::uintptr_t>(context_stack().back());
  return static_cast<int>((context - 1) % kDevices);
}

Stream& Machine::stream_of(cu::Stream handle) {
  const auto value = reinterpret_cast<std::uintptr_t>(handle);
  if (value <= 1) return contexts.at(current_device()).legacy;
  if (value == 2) {
    Stream& own = contexts.at(current_device()).per_thread[core::this_thread_number()];
    if (own.id == 0)
      own = {.id = ++last_stream_id, .device = current_device(), .is_blocking = true};
    return own;
  }
  const auto found = streams.find(value);
  if (found == streams.end()) reject(cu::kInvalidHandle, "a dead stream was touched");
  return found->second;
}

Event& Machine::event_of(cu::Event handle) {
  const auto found = events.find(reinterpret_cast<std::uintptr_t>(handle));
  if (found == events.end()) reject(cu::kInvalidHandle, "a dead event was touched");
  return found->second;
}

Stream* Machine::blocking_capturer(int device) {
  for (auto& [handle, stream] : streams) {
    if (stream.capture && stream.is_blocking && stream.device == device) return &stream;
  }
  return nullptr;
}

Stream& Machine::enter(cu::Stream handle) {
  Stream& stream = stream_of(handle);
  Context& context = contexts.at(stream.device);
  if (stream.capture && stream.capture->is_ruined) throw cu::Result{cu::kCaptureInvalidated};
  Stream* capturer = &stream == &context.legacy ? blocking_capturer(stream.device) : nullptr;
  if (capturer != nullptr) {
    ruin(*capturer->capture, cu::kCaptureImplicit, "the legacy stream was used");
  }
  stream.clock = joined(stream, &Stream::clock);
  return stream;
}

Clock Machine::joined(const Stream& stream, Clock Stream::*clock) {
  const Context& context = contexts.at(stream.device);
  Clock all = stream.*clock;
  if (clock == &Stream::clock) all.join(context.awaited);
  if (stream.is_blocking) all.join(context.legacy.*clock);
  if (&stream != &context.legacy) return all;
  for (const auto& [handle, other] : streams) {
    if (other.is_blocking && other.device == stream.device) all.join(other.*clock);
  }
  for (const auto& [thread, other] : context.per_thread) all.join(other.*clock);
  return all;
}

void Machine::launch(Stream& stream) {
  stream.clock.join(seen);
  stream.asked = joined(stream, &Stream::asked);
  stream.asked.join(seen);
  if (!stream.asked.covers(stream.clock)) ++delays.added_orders;
  stream.clock.raise(stream.id, stream.clock.at(stream.id) + 1);
  stream.asked.join(stream.clock);
  contexts.at(stream.device).all_work.join(stream.clock);
}

void Machine::add_node(Stream& stream) {
  const cu::Node node = ++last_handle;
  dependencies[node] = std::exchange(stream.last_nodes, {node});
}

bool Machine::is_stalled(const Clock& work) const {
  return std::ranges::any_of(
      stalls, [&](const auto& stall) { return work.at(stall.first) >= stall.second; });
}

bool Machine::has_finished(const Clock& work) {
  const Pace pace = options.pace;
  const bool is_lucky = pace == Pace::kEarly || (pace == Pace::kRandom && random() % 4 == 0);
  if (is_stalled(work) || (!is_lucky && !seen.covers(work))) return false;
  seen.join(work);
  return true;
}

void Machine::wait_on_host(const Clock& work, std::string_view name) {
  if (!seen.covers(work)) delays.host_waits.emplace_back(name);
  const auto is_awaited = [&](const auto& stall) { return work.at(stall.first) >= stall.second; };
  if (std::erase_if(stalls, is_awaited) > 0) delays.hangs.emplace_back(name);
  seen.join(work);
}

void Machine::touch(Stream& stream, Range range, std::uint64_t owner, std::uint8_t written) {
  for (Address at = range.begin; at < range.end();) {
    auto found = mappings.upper_bound(at);
    if (found == mappings.begin() || at - (--found)->first >= found->second.size ||
        !found->second.access.at(stream.device)) {
      reject(cu::kInvalidValue, "a kernel used an address that its GPU has no access to");
    }
    auto& [begin, mapping] = *found;
    const Bytes size = std::min(range.end(), begin + mapping.size) - at;
    mapping.kernels.raise(stream.id, stream.clock.at(stream.id));
    if (const char* fault = mapping.memory->shadow.use({at - begin, size}, owner, stream.id,
                                                       stream.clock, written)) {
      violations.push_back(core::concat(fault, " (owner ", owner, ", stream ", stream.id, ")"));
    }
    at += size;
  }
}

void Machine::wait(cu::Stream handle, cu::Event event_handle) {
  Stream& stream = enter(handle);
  const Event& event = event_of(event_handle);
  const std::shared_ptr<Graph> capture = event.capture.lock();
  if (stream.capture && stream.capture != capture) {
    ruin(*stream.capture, cu::kCaptureIsolation, "it waited for work outside it");
  }
  if (!event.is_captured) {
    stream.clock.join(event.clock);
    contexts.at(stream.device).all_work.join(event.clock);
    return;
  }
  if (!capture || capture->owner != 0) reject(cu::kInvalidValue, "an event's capture is over");
  if (!stream.capture) {
    stream.must_rejoin = true;
    stream.last_nodes.clear();
  }
  std::ranges::copy(event.last_nodes, std::back_inserter(stream.last_nodes));
  stream.capture = capture;
  for (auto& [other_handle, other] : streams) {
    if (other.id == event.captured_on && !stream.must_rejoin) other.must_rejoin = false;
  }
}

void Machine::reject(cu::Result result, const std::string& rule) {
  violations.push_back(rule);
  throw cu::Result{result};
}

void Machine::ruin(Graph& capture, cu::Result result, const std::string& how) {
  capture.is_ruined = true;
  reject(result, "a capture was ruined: " + how);
}

void Machine::require_safe(std::string_view name) {
  if (capture_mode() == cu::kRelaxedMode) return;
  for (auto& [handle, stream] : streams) {
    if (stream.capture && stream.capture->is_global) {
      ruin(*stream.capture, cu::kCaptureUnsupported, std::string(name));
    }
  }
}

void Machine::require_no_capture(int device, std::string_view name) {
  for (auto& [thread, stream] : contexts.at(device).per_thread) {
    if (stream.capture) ruin(*stream.capture, cu::kCaptureUnsupported, std::string(name));
  }
  for (auto& [handle, stream] : streams) {
    if (stream.capture && stream.device == device) {
      ruin(*stream.capture, cu::kCaptureUnsupported, std::string(name));
    }
  }
}

}  // namespace millpond::sim
