#include "support/random_program.hpp"

#include <cmath>
#include <random>
#include <thread>

#include "pinned/pinned_pool.hpp"
#include "support/chooser.hpp"

namespace millpond::test {
namespace {

constexpr Library kLibraries = 2;

struct Actor {
  StreamHandle handle;
  bool is_kept = false;
  bool allocates = true;  ///< Else the pool hears of it only when it is kept or recorded.
  bool can_capture = false;
  bool is_alive = true;
  /// Unrecorded reads that the stream must follow before each library's next allocation.
  std::array<std::vector<Cuda::Event>, kLibraries> rejoins;
};
using ActorRef = std::shared_ptr<Actor>;

struct Live {
  Owned block;
  ActorRef home;
  Library library = 0;
  std::vector<Cuda::Event> unrecorded;  ///< After its uses that the pool was not told of.
};

struct Shared {
  const Scenario& scenario;
  Pool& pool;
  Settings settings;
  Bytes limit;
  bool has_tap;  ///< Streams are kept from their creation, and all captures are announced.
  std::mutex mutex;
  std::vector<Address> mailbox;  ///< Blocks that another thread is to free.
  std::vector<std::string> faults;
  PinnedPool pinned;
};

/// One thread's share of the program.
class Program : Chooser {
 public:
  Program(Shared& shared, int thread)
      : Chooser(shared.scenario.seed * 64 + thread),
        shared_(shared),
        pool_(shared.pool),
        tags_{tag_named(concat("first of ", thread)), tag_named(concat("second of ", thread))} {
    cuda_.enter();
    if (thread == 0) actors_.push_back(std::make_shared<Actor>(Actor{kLegacy, true}));
    if (chance(4)) actors_.push_back(std::make_shared<Actor>(Actor{StreamHandle::kPerThread}));
  }

  void run() {
    using Step = void (Program::*)();
    static constexpr std::array<std::pair<int, Step>, 17> kSteps{{
        {24, &Program::allocate},
        {3, &Program::allocate_privately},
        {1, &Program::close_private_pool},
        {2, &Program::allocate_for_any_stream},
        {4, &Program::allocate_for_a_stream_ordered_earlier},
        {20, &Program::free},
        {5, &Program::free_elsewhere},
        {8, &Program::read_recorded},
        {12, &Program::read_unrecorded},
        {4, &Program::hand_over},
        {4, &Program::start_stream},
        {3, &Program::end_stream},
        {2, &Program::synchronize},
        {2, &Program::capture},
        {3, &Program::replay},
        {1, &Program::trim},
        {1, &Program::check_accounts},
    }};
    start_stream();
    for (int step = 0; step < shared_.scenario.steps; ++step) {
      int ticket = static_cast<int>(below(99));
      const auto* chosen = kSteps.begin();
      while ((ticket -= chosen->first) >= 0) ++chosen;
      try {
        if (shared_.scenario.pauses && chance(6)) change_residence();
        (this->*chosen->second)();
        pool_.check_invariants();
      } catch (const Error& error) {
        report(error.what());
      }
    }
    graphs_.clear();
    close_private_pool();
    for (const Live& live : live_) pool_.free(live.block.begin);
    for (const Live& live : paused_) pool_.free(live.block.begin);
    while (!actors_.empty()) end(take(actors_));
    cuda_.leave();
  }

 private:
  [[nodiscard]] bool is_alone() const { return shared_.scenario.threads == 1; }
  [[nodiscard]] bool is_covered(const Actor& actor) const {
    return actor.is_kept || shared_.settings.context_fences;
  }
  void report(const std::string& fault) {
    const std::lock_guard guard(shared_.mutex);
    shared_.faults.push_back(fault);
  }

  Bytes random_size() {
    if (chance(2)) return Bytes{1} << (10 + 4 * below(5));  // Sizes that repeat get reused at once.
    return static_cast<Bytes>(std::exp2(std::uniform_real_distribution(6.0, 26.5)(random_)));
  }

  static void follow(StreamHandle stream, const std::vector<Cuda::Event>& events) {
    for (const Cuda::Event& event : events) sim::wait(raw(stream), event.get());
  }
  static void rejoin(Actor& actor, Library library) {
    follow(actor.handle, std::exchange(actor.rejoins.at(library), {}));
  }

  std::optional<Owned> try_to_allocate(const Actor& actor, Library library) {
    const Bytes size = random_size();
    try {
      return Owned{{pool_.allocate(size, actor.handle, library), size}, sim::new_owner()};
    } catch (const Error& error) {
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
    }
    if (is_alone() && !is_capturing_ && pool_.stitches()) {
      pool_.trim();
      if (pool_.stats().held_bytes + round_up(size, kSmallPage) <= shared_.limit) {
        report(concat("a false out-of-memory for ", size, " bytes"));
      }
    }
    return {};
  }

  void allocate() { allocate_on(pick(actors_), nullptr); }
  void allocate_for_a_stream_ordered_earlier() {
    const ActorRef first_user = pick(actors_);
    allocate_on(pick(actors_), first_user->is_kept ? first_user.get() : nullptr);
  }
  void allocate_on(const ActorRef& home, const Actor* first_user) {
    if (!home->allocates) return;
    const auto library = static_cast<Library>(below(kLibraries));
    rejoin(*home, library);
    if (first_user != nullptr) order(first_user->handle, home->handle);
    const std::optional<Owned> block = try_to_allocate(*home, library);
    if (!block) return;
    if (first_user != nullptr) {
      block->use_on(first_user->handle);
      order(home->handle, first_user->handle);
    }
    block->use_on(home->handle);
    live_.push_back({*block, home, library, {cuda_.event_after(home->handle)}});
  }

  void allocate_privately() {
    const ActorRef home = pick(actors_);
    if (!home->allocates || has_paused_) return;
    if (private_pool_ == 0) private_pool_ = pool_.open_private(nullptr);
    rejoin(*home, 0);
    const Bytes size = random_size();
    adopt(home, size,
          [&] { return pool_.allocate_privately(private_pool_, size, home->handle, 0, true); });
  }
  void close_private_pool() {
    if (private_pool_ != 0) pool_.close_private(std::exchange(private_pool_, 0));
  }

  void allocate_for_any_stream() {
    const ActorRef user = pick(actors_);
    if (!is_covered(*user)) return;
    const Bytes size = random_size();
    adopt(user, size, [&] {
      const Address block =
          chance(4) ? pool_.allocate_on_own_pages(size) : pool_.allocate_for_any_stream(size, 0);
      pool_.record_stream(block, user->handle);  // So that a later hand-over knows the writer.
      return block;
    });
  }

  template <class Allocate>
  void adopt(const ActorRef& home, Bytes size, const Allocate& allocate) {
    try {
      const Owned block{{allocate(), size}, sim::new_owner()};
      block.use_on(home->handle);
      live_.push_back({block, home, 0, {cuda_.event_after(home->handle)}});
    } catch (const Error& error) {
      if (error.status() != MILLPOND_OUT_OF_MEMORY) throw;
    }
  }

  void free() {
    if (live_.empty()) return;
    const Live live = take(live_);
    if (live.home->is_alive && chance(2)) live.block.use_on(live.home->handle);
    Address address = live.block.begin;
    if (chance(4)) {
      const std::lock_guard guard(shared_.mutex);
      shared_.mailbox.push_back(address);
      if (shared_.mailbox.size() < 3) return;
      address = take(shared_.mailbox);
    }
    if (!pool_.free(address)) report("a live block was unknown");
  }

  void free_elsewhere() {
    if (live_.empty()) return;
    const Live live = take(live_);
    const StreamHandle stream = pick(actors_)->handle;
    follow(stream, live.unrecorded);
    live.block.use_on(stream);
    pool_.free(live.block.begin, stream);
  }

  void read_recorded() {
    if (live_.empty()) return;
    Live& live = pick(live_);
    const Actor& reader = *pick(actors_);
    sim::wait(raw(reader.handle), live.unrecorded.front().get());
    pool_.record_stream(live.block.begin + below(live.block.size), reader.handle);
    live.block.use_on(reader.handle);
    if (&reader == live.home.get()) live.unrecorded.push_back(cuda_.event_after(reader.handle));
  }

  void read_unrecorded() {
    if (live_.empty()) return;
    Live& live = pick(live_);
    const Actor& reader = *pick(actors_);
    if (!is_covered(reader) && !live.home->is_alive) return;
    sim::wait(raw(reader.handle), live.unrecorded.front().get());
    live.block.use_on(reader.handle);
    live.unrecorded.push_back(cuda_.event_after(reader.handle));
    if (is_covered(reader)) {
      live.home->rejoins.at(live.library).push_back(live.unrecorded.back());
    } else {
      order(live.home->handle, reader.handle);
    }
  }

  /// Another library takes the block, and never tells anyone what it does with it.
  void hand_over() {
    if (live_.empty()) return;
    Live& live = pick(live_);
    const StreamHandle consumer = pick(actors_)->handle;
    try {
      pool_.handover().hand_over_from(live.block.begin, {}, consumer);
    } catch (const Error& error) {
      if (is_alone() || error.status() != MILLPOND_UNSUPPORTED) throw;
      return;  // Another thread is capturing.
    }
    const Actor& other = *pick(actors_);
    const StreamHandle reader = is_covered(other) ? other.handle : consumer;
    order(reader, consumer);
    live.block.use_on(reader);
    live.unrecorded.push_back(cuda_.event_after(reader));
  }

  void start_stream() {
    if (actors_.size() >= 6) return;
    const bool blocking = chance(4);
    const bool is_kept = !chance(4);
    const bool is_tapped = is_kept && shared_.has_tap;
    actors_.push_back(std::make_shared<Actor>(Actor{
        cuda_.stream(blocking), is_kept, !chance(is_tapped ? 2 : 4), !blocking || is_alone()}));
    const StreamHandle stream = actors_.back()->handle;
    if (is_kept) is_tapped ? pool_.register_unnamed_stream(stream) : pool_.register_stream(stream);
  }

  void end_stream() {
    if (actors_.size() < 2) return;
    ActorRef actor = take(actors_);
    if (actor->handle > StreamHandle::kPerThread) {
      end(actor);
    } else {
      actors_.push_back(std::move(actor));
    }
  }
  void end(const ActorRef& actor) {
    actor->is_alive = false;
    if (actor->handle <= StreamHandle::kPerThread) return;
    if (actor->is_kept) pool_.unregister_stream(actor->handle);
    cuda_.destroy(actor->handle);
  }

  void synchronize() { cuda_.synchronize(pick(actors_)->handle); }
  void trim() { pool_.trim(chance(2) ? 0 : below(shared_.limit)); }

  void capture() {
    Actor& origin = *pick(actors_);
    if (!origin.can_capture) return;
    // No allocator can see a capture begin on another thread, or outside its calls.
    const bool announces =
        !is_alone() || shared_.settings.context_fences || shared_.has_tap || chance(2);
    if (announces) announce_capture(pool_);
    cuda_.begin_capture(origin.handle, is_alone() ? cu::kGlobalMode : cu::kRelaxedMode);
    is_capturing_ = true;
    for (std::size_t left = 1 + below(5); left > 0; --left) {
      if (const std::optional<Owned> temporary = try_to_allocate(origin, 0)) {
        temporary->use_on(origin.handle);
        pool_.free(temporary->begin);
      }
      const ActorRef bystander = pick(actors_);
      if (bystander.get() != &origin && bystander->handle != kLegacy)
        allocate_on(bystander, nullptr);
    }
    is_capturing_ = false;
    graphs_.push_back(cuda_.end_capture(origin.handle));
    if (announces) pool_.gate().announce_end();
    if (!graphs_.back()) {
      report("a capture failed");
      graphs_.pop_back();
    }
    if (graphs_.size() > 2) take(graphs_);
  }

  void replay() {
    const Actor& actor = *pick(actors_);
    if (graphs_.empty() || !is_covered(actor) || has_paused_) return;
    cuda_.launch(pick(graphs_), actor.handle);
    if (chance(3)) take(graphs_);
  }

  /// Other threads use their own tags meanwhile.
  void change_residence() {
    const std::span<const Tag> some =
        std::span(tags_).first(below(2) + (is_alone() ? below(2) : 1));
    const auto wait_for_work = [&] { pool_.gpus().wait_for_work(pool_.device()); };
    try {
      switch (below(6)) {
        case 0:
          has_paused_ = true;
          pool_.pause({some, chance(8) ? Backup(&shared_.pinned) : Backup(),
                       [] { return std::vector<Address>(); }, wait_for_work});
          break;
        case 1:
          pool_.resume(is_alone() ? std::span<const Tag>() : tags_);
          has_paused_ = false;
          break;
        case 2:
          pool_.resume(some);
          break;
        case 3:
          if (!paused_.empty()) pool_.free(take(paused_).block.begin);
          break;
        default:
          current_tag = chance(3) ? nullptr : tags_.at(below(2));
      }
    } catch (const Error& error) {
      const bool is_expected =
          error.status() == MILLPOND_OUT_OF_MEMORY ||
          (error.status() == MILLPOND_UNSUPPORTED && (!is_alone() || !pool_.stitches()));
      if (!is_expected) throw;
    }
    std::ranges::move(std::exchange(paused_, {}), std::back_inserter(live_));
    for (Live& live : std::exchange(live_, {}))
      (is_paused(live) ? paused_ : live_).push_back(std::move(live));
  }
  bool is_paused(const Live& live) {
    try {
      pool_.backing_of(live.block);
      return false;
    } catch (const Error&) {
      return true;
    }
  }

  void check_accounts() {
    if (!is_alone() || shared_.settings.checks) return;  // A survey leaves out guards.
    Bytes surveyed = 0;
    for (const millpond_span& span : pool_.survey()) surveyed += span.size;
    const millpond_stats stats = pool_.stats();
    const Bytes beside = sim::census().bytes - stats.held_bytes;
    const bool may_have_reserve = pool_.spill_stats().limit > 0;
    if (surveyed != stats.held_bytes + stats.paused_bytes + stats.spilled_bytes ||
        (beside != 0 && !(may_have_reserve && beside == kReserveForMoves))) {
      report("the survey, the statistics and the driver disagree on the bytes held");
    }
  }

  Shared& shared_;
  Pool& pool_;
  const Cuda& cuda_ = simulated();
  std::vector<ActorRef> actors_;
  std::vector<Live> live_;
  const std::array<Tag, 2> tags_;
  std::vector<Live> paused_;
  bool has_paused_ = false;
  std::vector<Cuda::Graph> graphs_;
  HeapId private_pool_ = 0;
  bool is_capturing_ = false;
};

}  // namespace

std::vector<std::string> run_random_program(const Scenario& scenario) {
  std::mt19937_64 random(scenario.seed);
  sim::reset({.pace = static_cast<sim::Pace>(random() % 3),
              .seed = scenario.seed,
              .drops_waits = scenario.drops_waits,
              .events_lie = scenario.events_lie,
              .driver_version = random() % 8 == 0 ? 12040 : 13000});
  const cu::Driver driver(MILLPOND_SIM_PATH);
  const Settings settings{
      .checks = scenario.checks,
      .segments = random() % 8 == 0,
      .context_fences = random() % 8 == 0,
      .waits = random() % 2 == 0 || scenario.drops_waits,
      .spill = Limit(scenario.pauses && scenario.seed % 2 == 1 ? 128 * kMiB : 0)};
  Tuning tuning =
      std::array{kAlwaysSaves, kAlwaysSaves, kNeverSaves, kAlwaysContended}[random() % 4];
  if (scenario.seed % 3 == 0) {  // Most large blocks may get fitted pages.
    tuning.fitted_from = 0;
    tuning.unused_share = 0.1;
    tuning.regrowth_share = 1e-6;
  }
  const Bytes limit = (192 * kMiB << random() % 4) + random() % 8 * kSmallPage;
  std::atomic<bool> saw_overrun = false;
  auto pool = std::make_unique<Pool>(
      make_cuda_device(driver, 0), settings,
      Surroundings{.on_overrun = [&](const std::string&) { saw_overrun = true; }}, tuning);
  pool->set_limit(limit);

  Shared shared{scenario, *pool, settings, limit, random() % 2 == 0};
  {
    std::vector<std::jthread> threads;
    threads.reserve(scenario.threads);
    for (int thread = 0; thread < scenario.threads; ++thread) {
      threads.emplace_back([&shared, thread] { Program(shared, thread).run(); });
    }
  }
  std::vector<std::string>& faults = shared.faults;
  for (const Address address : shared.mailbox) pool->free(address);
  pool->trim();
  if (saw_overrun) faults.emplace_back("a false overrun");
  if (pool->stats().peak_held_bytes > limit) faults.emplace_back("the limit was exceeded");
  if (sim::census().bytes != 0) faults.emplace_back("memory was left after the last trim");
  if (pool->stats().paused_bytes + pool->stats().spilled_bytes + shared.pinned.stats().live_bytes !=
      0) {
    faults.emplace_back("host memory was left after the last trim");
  }
  shared.pinned.trim(0);
  pool.reset();
  const sim::Census left = sim::census();
  if (left.events + left.reservations + left.streams != 0) faults.emplace_back("handles leaked");
  for (std::string& violation : sim::take_violations()) faults.push_back(std::move(violation));
  return faults;
}

}  // namespace millpond::test
