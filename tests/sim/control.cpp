#include <algorithm>
#include <utility>

#include "machine.hpp"

namespace millpond::sim {
namespace {

template <class Body>
auto locked(const Body& body) {
  const std::lock_guard guard(mutex());
  return body(*machine());
}

}  // namespace

void reset(const Options& options) {
  machine() = std::make_unique<Machine>(options);
  context_stack().clear();
}

void touch(cu::Stream stream, Range range, std::uint64_t owner) {
  launch_through_tap(stream);
  call("touch", kGivesBack, [&](Machine& sim) {
    Stream& target = sim.enter(stream);
    if (target.capture) {
      target.capture->touches.push_back(range);
      sim.add_node(target);
    } else {
      sim.launch(target);
      sim.touch(target, range, owner);
    }
  });
}

cu::Context green_context(int device) {
  return reinterpret_cast<cu::Context>(static_cast<std::uintptr_t>(device) + kDevices + 1);
}

std::uint64_t new_owner() {
  return locked([](Machine& sim) { return ++sim.last_owner; });
}

void wait(cu::Stream stream, cu::Event event) {
  call("wait", kGivesBack, [&](Machine& sim) { sim.wait(stream, event); });
}

bool is_ordered_after(cu::Stream waiter, cu::Stream target) {
  return locked([&](Machine& sim) {
    const Stream& leader = sim.stream_of(target);
    return std::max(sim.enter(waiter).clock.at(leader.id), sim.seen.at(leader.id)) >=
           leader.clock.at(leader.id);
  });
}

void stall(cu::Stream stream) {
  launch_through_tap(stream);
  call("stall", kGivesBack, [&](Machine& sim) {
    Stream& target = sim.enter(stream);
    sim.launch(target);
    sim.stalls.try_emplace(target.id, target.clock.at(target.id));
  });
}

void end_stalls() {
  locked([](Machine& sim) { sim.stalls.clear(); });
}

bool has_stall() {
  return locked([](Machine& sim) { return !sim.stalls.empty(); });
}

WorkRef work_on(cu::Stream stream) {
  return locked([&](Machine& sim) {
    const Stream& target = sim.stream_of(stream);
    return std::make_shared<Work>(
        Work{sim.joined(target, &Stream::clock), sim.joined(target, &Stream::asked)});
  });
}

WorkRef record(cu::Stream stream) {
  call("record", kGivesBack, [&](Machine& sim) {
    Stream& target = sim.enter(stream);
    target.asked = sim.joined(target, &Stream::asked);
  });
  return work_on(stream);
}

void follow(cu::Stream waiter, const WorkRef& work) {
  call("follow", kGivesBack, [&](Machine& sim) {
    Stream& stream = sim.enter(waiter);
    stream.clock.join(work->clock);
    stream.asked = sim.joined(stream, &Stream::asked);
    stream.asked.join(work->asked);
    sim.contexts.at(stream.device).all_work.join(work->clock);
  });
}

void allow_order(cu::Stream waiter, cu::Stream target) {
  locked([&](Machine& sim) {
    Stream& leader = sim.stream_of(target);
    Stream& follower = sim.stream_of(waiter);
    if (leader.is_blocking) leader.asked = sim.joined(leader, &Stream::asked);
    follower.asked = sim.joined(follower, &Stream::asked);
    follower.asked.join(leader.asked);
  });
}

bool is_stalled(const WorkRef& work) {
  return locked([&](Machine& sim) { return sim.is_stalled(work->clock); });
}

bool has_finished(const WorkRef& work) {
  return locked([&](Machine& sim) { return sim.has_finished(work->clock); });
}

void finish(const WorkRef& work) {
  locked([&](Machine& sim) {
    if (!sim.is_stalled(work->clock)) sim.seen.join(work->clock);
  });
}

Delays take_delays() {
  return locked([](Machine& sim) { return std::exchange(sim.delays, {}); });
}

std::vector<std::string> take_violations() {
  return locked([](Machine& sim) { return std::exchange(sim.violations, {}); });
}

std::uint64_t fail_call(std::uint64_t nth) {
  return locked([&](Machine& sim) { return std::exchange(sim.calls_to_failure, nth); });
}

void before_call(const std::string& name, std::function<void()> function) {
  locked([&](Machine& sim) {
    sim.hooks.erase(name);
    if (function) sim.hooks[name] = std::move(function);
  });
}

void lose_context() {
  locked([](Machine& sim) { sim.has_faulted = true; });
}

void leave_no_addresses() {
  locked([](Machine& sim) { sim.options.addresses = sim.reserved; });
}

void set_foreign_bytes(Bytes bytes) {
  locked([&](Machine& sim) { sim.foreign_bytes = bytes; });
}

Census census(int device) {
  return locked([&](Machine& sim) {
    const auto is_exportable = [](const auto& entry) { return entry.second->is_exportable; };
    Bytes host_pages = 0;
    for (const auto& [handle, memory] : sim.pages)
      host_pages += memory->is_hosts ? memory->size : 0;
    return Census{.bytes = sim.contexts.at(device).bytes,
                  .mappings = sim.mappings.size(),
                  .reservations = sim.reservations.size(),
                  .reserved = sim.reserved,
                  .streams = sim.streams.size(),
                  .events = sim.events.size(),
                  .exportable_pages =
                      static_cast<std::size_t>(std::ranges::count_if(sim.pages, is_exportable)),
                  .has_context = sim.contexts.at(device).is_retained,
                  .host_pages = host_pages,
                  .host_traffic = sim.host_traffic};
  });
}

std::uint64_t calls(const std::string& name) {
  return locked([&](Machine& sim) {
    std::uint64_t total = 0;
    for (const auto& [called, count] : sim.calls) {
      if (name.empty() ? called.starts_with("cu") : called == name) total += count;
    }
    return total;
  });
}

}  // namespace millpond::sim
