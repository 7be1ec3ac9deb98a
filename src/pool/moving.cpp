// Moving live pages between the device and the host: to make room, to save traffic, or on request.
#include "base/interruption.hpp"
#include "base/scope_exit.hpp"
#include "pool/slow_path.hpp"

namespace millpond::core {
namespace {

/// A move leaves this much of a full card to the driver, which needs some to map and to launch.
constexpr Bytes kRoomForDriver = 64 * kMiB;
/// Pages move in batches, so that a swap needs few host pages of its own.
constexpr Bytes kBatch = 256 * kMiB;

}  // namespace

bool SlowPath::can_move_unasked() const {
  return residency_.can_move_unasked() && heaps_.main().source()->traits().is_paged;
}

/// `body` runs with the lock, and with no other thread growing, stitching or shrinking.
Standstill::Outcome SlowPath::at_standstill(Time patience, const std::function<void()>& body) {
  Standstill::Outcome outcome = Standstill::kBusy;
  lock_.call_unlocked(MayBlock::kYes, [&] {
    outcome =
        residency_.standstill().run(residency_.devices(), patience, tuning_.spill.patience, [&] {
          const Locked locked(lock_);
          wait_for_no_driver_call();
          spilling_.note_standstill();
          body();
        });
  });
  return outcome;
}

/// The program has asked for the move, so this is more patient, and throws if it cannot be made.
void SlowPath::at_asked_standstill(const std::function<void()>& body) {
  const Time deadline = device_.now() + tuning_.spill.asked_patience;
  do {
    const Standstill::Outcome outcome = at_standstill(deadline - device_.now(), body);
    if (outcome == Standstill::kReached) return;
    if (outcome == Standstill::kCapturing) order_.gate().exclude_captures();
    lock_.call_unlocked(MayBlock::kYes, [] {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      throw_if_interrupted();
    });
  } while (device_.now() < deadline && !SubmissionGate::is_this_thread_inside());
  fail(MILLPOND_UNSUPPORTED, "no memory can move while a stream is busy, and one still was after ",
       std::chrono::duration_cast<std::chrono::seconds>(tuning_.spill.asked_patience).count(),
       " s. Synchronise first");
}

bool SlowPath::exchange(std::span<const Residency::Exchange> batches) {
  Bytes going = 0;
  for (const auto& [pages, to] : batches) {
    if (to == Residence::kSpilled) going = std::max(going, pages_.bytes_of(pages));
  }
  const Time start = device_.now();
  Residency::Exchanged done;
  const InFlight::Ticket ticket = driver_calls_.begin();
  spilling_.begin_spill(going);
  const ScopeExit until_done([&]() NOT_ANALYSED {
    spilling_.end_spill(going);
    spilling_.note_move(done.bytes, done.copying, device_.now() - start);
    accounts_.note_release();
    thaw_holes();
    ++shrinks_;
  });
  return residency_.exchange(batches, done);
}

/// Says whether any page went. Call it at a standstill.
bool SlowPath::send_to_host(Bytes wanted, bool may_be_small) {
  std::vector<PageId> going = spilling_.usage().choose_going(wanted, may_be_small);
  const Bytes room = spilling_.room_on_host().value_or(0);
  for (Bytes size = pages_.bytes_of(going); size > room; going.pop_back()) {
    size -= pages_[going.back()].home.size;
  }
  const std::array batch{Residency::Exchange{going, Residence::kSpilled}};
  if (going.empty() || !exchange(batch)) return false;
  spilling_.usage().note_eviction(going);
  spilling_.note_spill();
  return true;
}

bool SlowPath::evict(const std::function<Bytes()>& lacking, bool may_be_small) {
  if (!can_move_unasked() || !spilling_.room_on_host() || lacking() == 0 ||
      spilling_.usage().choose_going(1, may_be_small).empty()) {
    return false;
  }
  bool has_room = false;
  at_standstill(tuning_.spill.patience, [&]() NOT_ANALYSED {
    const Bytes wanted = lacking();
    wait_for_no_driver_call();
    has_room = wanted == 0 || send_to_host(wanted, may_be_small);
  });
  return has_room;
}

/// What must leave the device so that the pool can grow by `growth`.
Bytes SlowPath::lacking_for(Bytes growth) {
  const Bytes free = ask_for_free_memory();
  const Bytes on_device = growth > free ? growth - free + kRoomForDriver : 0;
  return std::max(on_device, excess(pages_.committed() + growth, limit_));
}

/// Whether the work so far has ended in time, which cannot be told during a capture. A request that
/// can spill must not wait for a stream that may be waiting for it.
bool SlowPath::is_host_wait_bounded() {
  if (!device_.traits().has_context_event) return true;
  const std::array<Device*, 1> own{&device_};
  Standstill::Outcome outcome = Standstill::kBusy;
  order_.fences().advance();
  lock_.call_unlocked(MayBlock::kYes, [&] {
    outcome = residency_.standstill().await_work(own, tuning_.spill.patience);
  });
  return outcome == Standstill::kReached;
}

/// The front of the growth gets what the device has left. A page that is made on the host needs no
/// standstill, so this also works during a capture and beside a stalled stream.
void SlowPath::grow_on_host(Attempt& attempt, Bytes growth) {
  const Bytes room = round_down(ask_for_room(), attempt.need.page_size);
  for (const Bytes on_device : {std::min(room, growth), Bytes{0}}) {
    begin_round(attempt);
    if (attempt.plan.place) return;
    if (growth - on_device > spilling_.room_on_host().value_or(0)) continue;
    const Extension extension =
        attempt.plan.view_shortfall && attempt.plan.extension.range.size != growth
            ? attempt.lane->heap().any_extension(*attempt.lane, attempt.need, growth)
            : attempt.plan.extension;
    const Bytes on_host = excess(extension.range.size, on_device);
    if (on_host > spilling_.room_on_host().value_or(0) || !grow(attempt, extension, on_host))
      continue;
    if (on_host > 0) spilling_.note_spill();
    return attempt.request.note_spill();
  }
}

/// Restores on the host what the device has no room for, so that the rest fits.
void SlowPath::resume_on_host(Attempt& attempt, Bytes paused) {
  const Bytes lacking = std::min(lacking_for(paused), paused);
  const std::vector<PageId> pages = spilling_.usage().choose_paused(attempt.resume->heaps, lacking);
  const Bytes size = pages_.bytes_of(pages);
  if (size == 0 || size < lacking || size > spilling_.room_on_host().value_or(0)) return;
  spilling_.begin_spill(size);
  const ScopeExit until_done([&]() NOT_ANALYSED { spilling_.end_spill(size); });
  if (!residency_.resume(*attempt.resume, pages)) return;
  spilling_.note_spill();
  attempt.request.note_spill();
}

void SlowPath::release_idle_on_host() {
  parking_.collect();
  thaw_holes();
  order_.fences().advance();
  for (const SizeClass size_class : kSizeClasses) {
    heaps_.for_each_trading([&](Heap& heap)
                                NOT_ANALYSED { shrink(heap, size_class, kUnlimited, kOnHost); });
  }
}

/// Gives back idle pages until the pool could grow by `wanted`, and says how much it can. Call it
/// at a standstill. It calls no source of the program's, which might need an interpreter's lock.
Bytes SlowPath::make_room_at_standstill(Bytes wanted) {
  wait_for_freed_memory();
  release_idle_on_host();
  shrink_all(kOwnPagesHeap);
  Bytes lacking = lacking_for(wanted);
  for (const SizeClass size_class : {kLarge, kSmall}) {
    heaps_.for_each_trading([&](Heap& heap) NOT_ANALYSED {
      lacking = excess(lacking, shrink(heap, size_class, lacking).bytes);
    });
  }
  const Bytes room = ask_for_room();
  wait_for_no_driver_call();
  return std::min(room, excess(limit_, pages_.committed()));  // Others may have grown meanwhile.
}

/// Up to `room` bytes of those that `is_chosen` accepts, the hottest first.
void SlowPath::bring_home(Bytes room, const std::function<bool(const Page&)>& is_chosen) {
  std::vector<Residency::Exchange> batches;
  for (const PageId page : spilling_.usage().choose_coming(room, is_chosen)) {
    if (batches.empty() || pages_.bytes_of(batches.back().pages) >= kBatch) {
      batches.push_back({{}, Residence::kMapped});
    }
    batches.back().pages.push_back(page);
  }
  if (!batches.empty()) exchange(batches);
  budget_.note_live(resident());
}

SlowPath::Relief SlowPath::find_relief(Bytes peak_live) {
  const IdlePages idle = find_idle_pages();
  const Bytes rise = excess(peak_live, observer_.ledger().live());
  const Bytes reserve = rise + share_of(rise, 2 * tuning_.slack_share);
  const Bytes free = excess(ask_for_free_memory(), kRoomForDriver);
  const Bytes under_limit = excess(limit_, excess(pages_.committed(), idle.held));
  return {.reserve = reserve,
          .room = std::min(std::min(free, device_.traits().capacity) + idle.held, under_limit),
          .in_use = excess(spilling_.usage().bytes_that_may_come(), idle.on_host)};
}

void SlowPath::relieve(Bytes peak_live) {
  const Relief relief = find_relief(peak_live);
  const Bytes spilled = spilling_.spilled();
  const Bytes staying = excess(relief.in_use + relief.reserve, relief.room);
  const Bytes least = std::max(kRoomForDriver, spilled / 16);
  if (spilled == 0 || (staying > 0 && spilled < staying + least)) return;
  if (relief.in_use > staying && can_move_unasked()) {
    at_standstill(tuning_.spill.patience, [&]() NOT_ANALYSED {
      const Bytes coming = relief.in_use - staying;
      bring_home(std::min(coming, make_room_at_standstill(coming)),
                 [&](const Page& page) NOT_ANALYSED { return spilling_.usage().may_come(page); });
    });
  } else {
    release_idle_on_host();
  }
  if (spilling_.spilled() < spilled) spilling_.pressure().note_relief(device_.now());
}

void SlowPath::swap_pages() {
  if (!can_move_unasked() || spilling_.usage().choose_swaps().empty()) return;
  at_standstill(tuning_.spill.patience, [&]() NOT_ANALYSED {
    const Bytes room = excess(spilling_.limit(), spilling_.spilled());
    const std::vector<Usage::Swap> swaps = spilling_.usage().choose_swaps();
    Bytes coming = 0;
    for (const Usage::Swap& swap : swaps) coming += pages_[swap.coming].home.size;
    // Making the host pages of one batch then takes no longer than copying all that goes.
    const Bytes batch = std::clamp<Bytes>(coming / 16, 2 * kLargePage, kBatch);
    std::vector<Residency::Exchange> batches;
    Bytes going = 0;
    for (const Usage::Swap& swap : swaps) {
      const Bytes size = pages_.bytes_of(swap.going);
      if (size > room) break;
      if (going + size > std::min(batch, room) || batches.empty()) {
        batches.insert(batches.end(), {{{}, Residence::kSpilled}, {{}, Residence::kMapped}});
        going = 0;
      }
      going += size;
      std::ranges::copy(swap.going, std::back_inserter(batches[batches.size() - 2].pages));
      batches.back().pages.push_back(swap.coming);
    }
    if (!batches.empty()) exchange(batches);
  });
}

void SlowPath::note_hazards_are_over() {
  if (can_move_unasked()) at_standstill(tuning_.spill.patience, [] {});
}

void SlowPath::keep_on_device(Range range) {
  while (residency_.is_exchanging()) wait_for_other_threads();
  pages_.note_exported(range);
  const auto is_wanted = [](const Page& page) { return page.is_exported; };
  const auto wanted = [&]() NOT_ANALYSED {
    return pages_.bytes_of(spilling_.usage().choose_coming(kUnlimited, is_wanted));
  };
  if (pages_.on_host() == 0 || !can_move_unasked() || wanted() == 0) return;
  at_standstill(tuning_.spill.patience, [&]() NOT_ANALYSED {
    const Bytes lacking = excess(wanted(), make_room_at_standstill(wanted()));
    if (lacking > 0) send_to_host(lacking, true);
    bring_home(make_room_at_standstill(wanted()), is_wanted);
  });
}

void SlowPath::offload(const std::set<HeapId>& heaps) {
  at_asked_standstill([&]() NOT_ANALYSED {
    trim_heaps(heaps);
    wait_for_no_driver_call();
    Residency::Exchange going{{}, Residence::kOffloaded};
    pages_.for_each([&](PageId id) NOT_ANALYSED {
      const Page& page = pages_[id];
      if (heaps.contains(page.heap) && can_move(page)) going.pages.push_back(id);
    });
    if (!going.pages.empty() && !exchange({&going, 1})) {
      fail(MILLPOND_OUT_OF_MEMORY, "the host has no ", format_size(pages_.bytes_of(going.pages)),
           " that the GPU can use. Nothing has moved");
    }
    pages_.set_offloaded(heaps, true);
    restart_budget();
  });
}

/// Spilled pages come home by themselves in time, so only offloaded ones are worth an error.
void SlowPath::bring_heaps_home(const std::set<HeapId>& heaps) {
  const auto is_wanted = [&](const Page& page) { return heaps.contains(page.heap); };
  const auto wanted = [&]() NOT_ANALYSED {
    return pages_.bytes_of(spilling_.usage().choose_coming(kUnlimited, is_wanted));
  };
  if (pages_.on_host() == 0 || wanted() == 0) return;
  const auto is_offloaded = [&](const Page& page) {
    return is_wanted(page) && page.residence == Residence::kOffloaded;
  };
  const auto move = [&]() NOT_ANALYSED {
    make_room_at_standstill(0);  // What is idle need not come home.
    bring_home(make_room_at_standstill(wanted()), is_wanted);
    // What stays counts as spilled, and so comes home by itself, unless that passes the setting.
    const Bytes staying =
        pages_.bytes_of(spilling_.usage().choose_coming(kUnlimited, is_offloaded));
    if (staying <= spilling_.room_on_host().value_or(kUnlimited))
      pages_.set_offloaded(heaps, false);
  };
  if (spilling_.usage().choose_coming(kUnlimited, is_offloaded).empty()) {
    at_standstill(tuning_.spill.patience, move);
  } else {
    at_asked_standstill(move);
  }
}

}  // namespace millpond::core
