#include "share/exports.hpp"

#include "base/blocking.hpp"
#include "base/signals.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

using std::chrono::milliseconds;

/// PyTorch's own limit. Past it a send waits for its stream, as PyTorch's does.
constexpr std::size_t kMostEvents = 1000;
/// PyTorch's receivers tell nobody when they are done, so their counts are polled.
constexpr milliseconds kShortestPause{1};
constexpr milliseconds kLongestPause{32};
/// A process that ends by `_exit` leaves its file of counts behind, so an unused one goes soon.
constexpr milliseconds kUnusedCountsStay{500};

/// The stream of the block at `address`, if work can be queued there now.
std::optional<StreamHandle> own_stream_of(Pool& pool, Address address) {
  const std::optional<millpond_block> block = pool.find(address);
  if (!block || block->stream == MILLPOND_STREAM_NONE) return {};
  const StreamHandle stream = block->stream != nullptr
                                  ? StreamHandle{reinterpret_cast<std::uintptr_t>(block->stream)}
                                  : StreamHandle::kLegacy;
  if (!pool.name_stream(stream) || pool.device().capture_state(stream) != Capture::kNone) return {};
  return stream;
}

}  // namespace

void Exports::describe_pages(Export& memory, const Backing& backing) {
  Pool& pool = Process::get().pool(memory.device);
  const Range range = memory.range;
  memory.pauses = pool.residency().pauses();
  memory.first_page = backing.begin;
  memory.pages = pages_.pin(memory.device, backing);
  const std::optional<millpond_block> block = pool.find(range.begin);
  const bool is_whole = block && reinterpret_cast<Address>(block->base) == range.begin &&
                        block->requested == range.size;
  memory.memory_field =
      MemoryField{memory.handle.sender, is_whole ? 0 : range.size, PageList::of(backing)}.encode(
          pages_.lasting_tickets(*memory.pages), memory.torch_minor);
}

void Exports::renew_pages(const Export& memory) {
  Pool& pool = Process::get().pool(memory.device);
  const std::lock_guard alone(renewing_);
  if (memory.pauses == pool.residency().pauses()) return;
  const std::optional<Backing> backing = pool.backing_of(memory.range);
  // If they are the same, receivers may be using them. Others were paused, so that none is.
  if (!backing || backing->pages.front().serial == memory.pages->serials().front()) return;
  std::unique_lock guard(mutex_);
  Export& own = entries_.at(memory.handle.number).memory;
  guard.unlock();
  describe_pages(own, *backing);
}

const Export& Exports::add(int device, Range range, const Backing& backing, const Secret& sender,
                           int torch_minor) {
  Export memory{.handle = Handle::make(sender, device),
                .device = device,
                .range = range,
                .torch_minor = torch_minor};
  describe_pages(memory, backing);
  BeforeExit::arm(device != MILLPOND_HOST);

  const std::lock_guard guard(mutex_);
  memory.handle.number = ++last_export_;
  memory.handle.seal();
  return entries_.try_emplace(last_export_, Entry{std::move(memory)}).first->second.memory;
}

std::optional<SharedEvent> Exports::take_event(int device, Port& port) {
  std::unique_lock guard(mutex_);
  std::deque<SpareEvent>& spares = spare_events_[device];
  // A receiver may still open an event's earlier send, and would wait for the new record alone.
  if (!spares.empty() && counters_.progress_of(spares.front().completion) == Counters::kPassed) {
    const SharedEvent event = spares.front().event;
    spares.pop_front();
    return event;
  }
  if (events_ >= kMostEvents) return {};
  guard.unlock();
  const std::optional<SharedEvent> event = port.create_shared_event();
  guard.lock();
  if (event) ++events_;
  return event;
}

SendNote Exports::mark_writes(const Export& memory, StreamHandle stream, Sent& sent) {
  Pool& pool = Process::get().pool(memory.device);
  Port& port = pool.device().port();
  if (pool.device().capture_state(stream) != Capture::kNone) {
    fail(MILLPOND_UNSUPPORTED, "a tensor cannot be shared while its stream is capturing");
  }
  const BlockingScope blocking;  // A stream whose queue is full blocks whoever adds to it.
  counters_.reach_from(port);
  sent.event = take_event(memory.device, port);
  if (sent.event) {
    pool.device().record(sent.event->handle, stream);
  } else if (memory.device != MILLPOND_HOST) {
    pool.handover().synchronize(stream);
  }
  SendNote note{.handle = memory.handle, .writes = {counters_.signal(port, stream)}};
  // A queue pickles on a thread of its own, whose current stream is not the writer's.
  if (const auto own = own_stream_of(pool, memory.range.begin); own && own != stream) {
    note.writes[1] = counters_.signal(port, *own);
  }
  return note;
}

Sent Exports::send(const Export& memory, StreamHandle stream, Owner owner) {
  renew_pages(memory);
  Sent sent;
  SendNote note = mark_writes(memory, stream, sent);

  const std::lock_guard guard(mutex_);
  if (!counts_ || counts_->is_full()) counts_ = std::make_shared<ReferenceCounts>();
  if (!has_sweeper_) {
    const SignalsBlocked blocked;
    std::thread([this] { sweep_forever(); }).detach();
    has_sweeper_ = true;
  }
  if (is_sweeper_idle_) needs_sweeps_.notify_one();

  Entry& entry = entries_.at(memory.handle.number);
  note.number = ++last_send_;
  sent.counter_field = encode_counter_field(counts_->name(), note);
  sent.counter_index = counts_->add();
  Send& send = sends_[note.number] = {&entry, owner, counts_, sent.counter_index};
  if (sent.event) send.event = {*sent.event, note.writes[0]};
  entry.sends.insert(note.number);
  ++entry.references;
  bytes_[memory.device] += memory.range.size;
  claims_.post(note.number);
  return sent;
}

void Exports::drop(const Export& memory, Owner owner) {
  Owners due;
  {
    const std::lock_guard guard(mutex_);
    Entry& entry = entries_.at(memory.handle.number);
    entry.owner = owner;
    entry.is_kept = false;
    for (auto next = entry.sends.begin(); next != entry.sends.end();) {
      const auto send = sends_.find(*next++);
      claims_.mark_dropped(send->first);  // First, so that a later return is announced.
      if (settle(*send, 0)) end_hold(entry, remove(send), due);
    }
    unreference(entry, due);
  }
  for (const Owner& each : due) each.let_go();
}

std::shared_ptr<const Export> Exports::lease(const Handle& handle, std::uint64_t send) {
  std::unique_lock guard(mutex_);
  Entry* entry = find(handle);
  if (entry == nullptr) {
    fail(MILLPOND_INVALID_ARGUMENT,
         "the shared tensor is stale: it was opened and dropped before, and its sender has dropped "
         "it too. A sender must keep a tensor that is to be opened more than once");
  }
  const std::optional<Owner> taken = take_over(*entry, send);
  if (!taken) {
    ++entry->references;
    bytes_[entry->memory.device] += entry->memory.range.size;
  }
  guard.unlock();
  return {&entry->memory, [this, entry, owner = taken.value_or(Owner{})](const Export* /*memory*/) {
            Owners due;
            const std::lock_guard again(mutex_);
            end_hold(*entry, owner, due);
            let_go_later(std::move(due));
          }};
}

void Exports::decline(const Handle& handle, std::uint64_t send) {
  Owners due;
  const std::lock_guard guard(mutex_);
  if (Entry* entry = find(handle)) {
    if (const std::optional<Owner> owner = take_over(*entry, send)) end_hold(*entry, *owner, due);
  }
  let_go_later(std::move(due));
}

void Exports::decline_all() {
  Owners due;
  const std::lock_guard guard(mutex_);
  for (auto next = sends_.begin(); next != sends_.end();) {
    const auto send = next++;
    Entry& entry = *send->second.entry;
    if (claims_.withdraw(send->first)) end_hold(entry, remove(send), due);
  }
  let_go_later(std::move(due));
}

void Exports::sweep(Claims::Receiver dead) {
  const std::lock_guard guard(mutex_);
  let_go_later(end_settled(dead));
}

void Exports::collect() {
  std::unique_lock guard(mutex_);
  const Owners due = end_settled(0);
  guard.unlock();
  for (const Owner& owner : due) owner.let_go();
}

Exports::Owners Exports::end_settled(Claims::Receiver dead) {
  Owners due;
  for (auto next = sends_.begin(); next != sends_.end();) {
    const auto send = next++;
    Entry& entry = *send->second.entry;
    if (settle(*send, dead)) end_hold(entry, remove(send), due);
  }
  return due;
}

bool Exports::has_claims(Claims::Receiver receiver) {
  const std::lock_guard guard(mutex_);
  return std::ranges::any_of(sends_, [&](const Sends::value_type& send) {
    const Claims::State state = claims_.state_of(send.first);
    return state.receiver == receiver && !state.is_returned;
  });
}

Bytes Exports::bytes(int device) {
  const std::lock_guard guard(mutex_);
  return bytes_[device];
}

void Exports::list_blocks(int device, std::vector<Address>& blocks) {
  const std::lock_guard guard(mutex_);
  for (const auto& [number, entry] : entries_) {
    const bool is_shared = entry.references > (entry.is_kept ? 1 : 0);
    if (is_shared && entry.memory.device == device) blocks.push_back(entry.memory.range.begin);
  }
}

void Exports::sweep_forever() {
  std::unique_lock guard(mutex_);
  for (milliseconds pause = kShortestPause;;) {
    const auto has_sends = [&] { return !sends_.empty(); };
    is_sweeper_idle_ = true;
    if (!needs_sweeps_.wait_for(guard, kUnusedCountsStay, has_sends)) {
      counts_.reset();
      needs_sweeps_.wait(guard, has_sends);
    }
    is_sweeper_idle_ = false;
    const std::pair before{last_send_, sends_.size()};
    guard.unlock();
    std::this_thread::sleep_for(pause);
    sweep();
    guard.lock();
    const bool is_quiet = before == std::pair{last_send_, sends_.size()};
    pause = is_quiet ? std::min(2 * pause, kLongestPause) : kShortestPause;
  }
}

void Exports::let_go_later(Owners owners) {
  if (owners.empty()) return;
  dropper_.push([owners = std::move(owners)] {
    const BeforeExit scope;
    for (const Owner& owner : owners) owner.let_go();
  });
}

Exports::Entry* Exports::find(const Handle& handle) {
  const auto found = entries_.find(handle.number);
  const bool is_it = found != entries_.end() && found->second.memory.handle.equals(handle);
  return is_it ? &found->second : nullptr;
}

bool Exports::settle(const Sends::value_type& send, Claims::Receiver dead) {
  const Claims::State state = claims_.state_of(send.first);
  if (state.receiver == 0) {
    return send.second.counts->is_released(send.second.index) && claims_.withdraw(send.first);
  }
  if (!state.is_returned && state.receiver != dead) return false;
  claims_.clear(send.first);
  return true;
}

std::optional<Owner> Exports::take_over(Entry& entry, std::uint64_t send) {
  if (!entry.sends.contains(send) || !claims_.withdraw(send)) return {};
  return remove(sends_.find(send));
}

Owner Exports::remove(Sends::iterator send) {
  const auto removed = sends_.extract(send);
  const Send& ended = removed.mapped();
  ended.entry->sends.erase(removed.key());
  if (ended.event) spare_events_[ended.entry->memory.device].push_back(*ended.event);
  return ended.owner;
}

void Exports::end_hold(Entry& entry, Owner holds, Owners& due) {
  if (holds.release != nullptr) due.push_back(holds);
  bytes_[entry.memory.device] -= entry.memory.range.size;
  unreference(entry, due);
}

void Exports::unreference(Entry& entry, Owners& due) {
  if (--entry.references > 0) return;
  if (entry.owner.release != nullptr) due.push_back(entry.owner);
  entries_.erase(std::uint64_t{entry.memory.handle.number});
}

}  // namespace millpond::core
