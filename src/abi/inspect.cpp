#include "millpond/inspect.h"

#include "abi/boundary.hpp"
#include "intercept/memory.hpp"

namespace millpond::abi {

extern "C" {

namespace {

void write_text(const std::string& source, char* text, size_t capacity) {
  if (capacity == 0) fail(MILLPOND_INVALID_ARGUMENT, "the capacity must not be 0");
  char* const begin = &required(text, "text");
  begin[source.copy(begin, capacity - 1)] = '\0';
}

}  // namespace

millpond_status millpond_report(int device, char* text, size_t capacity) {
  return guarded([&] { write_text(pool_of(device).report(), text, capacity); });
}

millpond_status millpond_describe_fallback(int device, char* text, size_t capacity) {
  return guarded([&] { write_text(pool_of(device).fallback(), text, capacity); });
}

void millpond_set_site_hook(millpond_site_hook hook) { Process::get().sites().set_hook(hook); }

void millpond_set_line_hooks(const millpond_line_hooks* hooks) { LeakFinder::set_hooks(hooks); }

millpond_status millpond_find_growth(size_t count, const uint32_t* groups, const int64_t* changes,
                                     const double* times,
                                     void (*visit)(uint32_t, uint64_t, double, void*),
                                     void* argument) {
  return guarded([&] {
    constexpr double kLatest = 0x1p62;
    std::unordered_map<std::uint32_t, Trend> trends;
    Instant now;
    Time end{};
    for (std::size_t index = 0; index < count; ++index) {
      end = Time(static_cast<Time::rep>(std::min(times[index], kLatest)));
      const std::int64_t change = changes[index];
      if (change < 0) trends[groups[index]].remove(-change, now);
      if (change <= 0) continue;
      now = {now.allocations + 1, end};
      trends[groups[index]].add(change, now);
    }
    for (const auto& [group, trend] : trends) {
      const std::optional<Trend::Rise> rise = trend.rise(judged_at(now, end));
      if (!rise || !has_lasted(*rise, now.allocations)) continue;
      const auto time = static_cast<double>(std::max(rise->time, Time{1}).count());
      visit(group, rise->reached, static_cast<double>(rise->bytes) / time, argument);
    }
  });
}

millpond_status millpond_start_recording(const char* path, unsigned flags) {
  return guarded([&] {
    if (required(path, "path") == '\0') fail(MILLPOND_INVALID_ARGUMENT, "the path is empty");
    if ((flags & ~(MILLPOND_RECORD_STACKS | MILLPOND_RECORD_IF_USED)) != 0) {
      fail(MILLPOND_INVALID_ARGUMENT, "unknown flags in ", flags);
    }
    Process::get().start_recording(path, flags);
    intercept::outside().record_all();
  });
}

millpond_status millpond_stop_recording() {
  return guarded([] { Process::get().stop_recording(); });
}

millpond_status millpond_record_role(const void* pointer, int role, const char* module) {
  millpond_block block{.struct_size = sizeof(block)};
  if (const millpond_status status = millpond_find_block(pointer, &block)) return status;
  return guarded([&] {
    if (static_cast<std::size_t>(role) >= Recording::kRoles.size()) {
      fail(MILLPOND_INVALID_ARGUMENT, "there is no role ", role);
    }
    const Recorder::Row row{.op = Recording::kRoles.at(role),
                            .id = address_of(block.base),
                            .module = Process::get().sites().keep(&required(module, "module"))};
    if (block.device != MILLPOND_DRY) Process::get().record(row, block.device);
  });
}

millpond_status millpond_check_guards(uint64_t* overruns) {
  return guarded([&] {
    std::uint64_t& count = required(overruns, "overruns");
    Process::get().for_each_pool([](int /*device*/, Pool& pool) { pool.check_guards(); });
    count = Process::get().overruns();
  });
}

}  // extern "C"
}  // namespace millpond::abi
