#include "history.hpp"

#include "trace_segments.hpp"

namespace millpond::shim {

std::vector<std::string>& History::compile_contexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

std::string& History::user_metadata() {
  thread_local std::string metadata;
  return metadata;
}

void History::configure(bool enabled, cca::CreateContextFn gather, size_t most_entries,
                        cca::RecordContext when, bool clear, std::set<Action> skipped) {
  TORCH_CHECK(when == cca::RecordContext::NEVER || gather != nullptr, "no way to gather stacks");
  const std::lock_guard guard(mutex_);
  if (enabled && !clock_) clock_.emplace();
  skipped_ = std::move(skipped);
  most_entries_ = std::max<size_t>(most_entries, 1);
  gather_ = enabled ? gather : nullptr;
  when_ = enabled ? when : cca::RecordContext::NEVER;
  is_enabled_ = enabled;
  is_listening_ = enabled || !trackers_.empty();
  if (!enabled || clear) {
    traces_.clear();
    annotations_.clear();
  }
  if (!is_listening_) births_.clear();
}

void History::attach(cca::AllocatorTraceTracker tracker) {
  const std::lock_guard guard(mutex_);
  trackers_.push_back(std::move(tracker));
  is_listening_ = true;
}

void History::listen(cca::AllocatorTraceTracker listener) {
  attach(std::move(listener));
  const std::lock_guard guard(mutex_);
  ++own_listeners_;
}

bool History::has_trackers() {
  const std::lock_guard guard(mutex_);
  return trackers_.size() > own_listeners_;
}

Context History::gather(cca::RecordContext level) {
  const cca::CreateContextFn function = gather_;
  return function != nullptr && when_.load() >= level ? function() : nullptr;
}

void History::on_allocate(const Event& event) {
  const Context context = gather(cca::RecordContext::STATE);
  const std::lock_guard guard(mutex_);
  births_[event.address] = {context, event.pool};
  append(Action::ALLOC, event, context);
}

void History::on_free(Event event) {
  Context context = gather(cca::RecordContext::ALL);
  const std::lock_guard guard(mutex_);
  if (const auto birth = births_.extract(event.address)) {
    event.pool = birth.mapped().pool;
    if (!context) context = birth.mapped().context;
  }
  append(Action::FREE_REQUESTED, event, context);
  append(Action::FREE_COMPLETED, event, context);
}

void History::note(Action action, const Event& event) {
  if (!is_listening()) return;
  const Context context = gather(cca::RecordContext::STATE);
  const std::lock_guard guard(mutex_);
  append(action, event, context);
}

void History::trim(DeviceIndex device) {
  if (!is_enabled_) return require(millpond_trim(device));
  const Stretches before = stretches_of(device);
  require(millpond_trim(device));
  const Stretches gone = without(before, stretches_of(device));
  const Context context = gather(cca::RecordContext::ALL);
  const std::lock_guard guard(mutex_);
  for (const auto& [end, begin] : gone) {
    keep(entry_for(Action::SEGMENT_UNMAP,
                   {device, reinterpret_cast<void*>(begin), end - begin, nullptr}, context));
  }
}

cca::TraceEntry History::entry_for(Action action, const Event& event, const Context& context) {
  const std::vector<std::string>& compiling = compile_contexts();
  cca::TraceEntry entry(action, event.device, reinterpret_cast<size_t>(event.address), event.size,
                        event.stream, event.pool, c10::getApproximateTime(),
                        when_.load() >= cca::RecordContext::ALLOC ? context : nullptr,
                        compiling.empty() ? "N/A" : compiling.back());
#if MILLPOND_TORCH_MINOR >= 10
  entry.user_metadata_ = event.metadata != nullptr ? *event.metadata : user_metadata();
#endif
  return entry;
}

void History::append(Action action, const Event& event, const Context& context) {
  cca::TraceEntry entry = entry_for(action, event, context);
  for (const auto& tracker : trackers_) tracker(entry);
  keep(std::move(entry));
}

void History::keep(cca::TraceEntry entry) {
  if (!is_enabled_ || skipped_.count(entry.action_) != 0) return;
  std::deque<cca::TraceEntry>& trace = traces_[entry.device_];
  trace.push_back(std::move(entry));
  while (trace.size() > most_entries_) trace.pop_front();
}

void History::annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
  if (!is_enabled_) return;
  AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
  for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
  const std::lock_guard guard(mutex_);
  annotations_.push_back(std::move(entry));
  while (annotations_.size() > most_entries_) annotations_.pop_front();
}

Context History::context_of(const void* block) {
  const std::lock_guard guard(mutex_);
  const auto found = births_.find(block);
  return found != births_.end() ? found->second.context : nullptr;
}

void History::add_traces(cca::SnapshotInfo& snapshot, size_t device_count) {
  snapshot.device_traces.resize(device_count);
  const std::lock_guard guard(mutex_);
  if (!clock_) return;
  const auto to_nanoseconds = clock_->makeConverter();
  const auto date = [&](auto& entries) {
    for (auto& entry : entries) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
  };
  for (const auto& [device, trace] : traces_) {
    date(snapshot.device_traces.at(device) = with_past_segments(trace, snapshot.segments));
  }
  snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
  date(snapshot.external_annotations);
}

}  // namespace millpond::shim
