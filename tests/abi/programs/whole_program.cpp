#include "whole_program.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <optional>
#include <random>
#include <thread>

#include "base/text.hpp"
#include "cast.hpp"
#include "millpond/internal.h"
#include "millpond/native.h"
#include "millpond/pause.h"
#include "millpond/pinned.h"

namespace millpond::test {
namespace {

using core::kMiB;

constexpr int kSteps = 240;
constexpr int kTaggedPool = -1;
constexpr const char* kTag = "sleeper";

void note_fault(Verdict& verdict, Verdict::Property property, const std::string& text) {
  auto& fault = verdict.faults.at(property);
  if (!verdict.breaks(property)) text.copy(fault.data(), fault.size() - 1);
}

class Player {
 public:
  Player(const WholeProgram& program, Verdict& verdict)
      : program_(program), verdict_(verdict), random_(program.seed) {}

  void play() {
    static constexpr Step kChoices[] = {{60, "allocate", &Player::allocate},
                                        {60, "free", &Player::free},
                                        {12, "read recorded", &Player::read_recorded},
                                        {8, "read unrecorded", &Player::read_unrecorded},
                                        {10, "hand over", &Player::hand_over},
                                        {8, "use as recipient", &Player::use_as_recipient},
                                        {5, "frames", &Player::pass_frames},
                                        {4, "requests", &Player::serve_requests},
                                        {6, "start stream", &Player::start_stream},
                                        {4, "end stream", &Player::end_any_stream},
                                        {5, "stall", &Player::stall},
                                        {14, "time passes", &Player::let_time_pass},
                                        {3, "capture", &Player::capture},
                                        {3, "replay", &Player::replay},
                                        {3, "trim", &Player::trim},
                                        {6, "pinned", &Player::use_pinned},
                                        {3, "native", &Player::call_natively},
                                        {1, "pause", &Player::pause},
                                        {1, "reset", &Player::reset}};
    start();
    std::vector<int> weights;
    // Each program leans on steps of its own.
    for (const Step& step : kChoices)
      weights.push_back(step.weight * (step.weight > 50 ? 2 : static_cast<int>(below(5))));
    std::discrete_distribution<> choose(weights.begin(), weights.end());
    for (int count = 0; count < kSteps; ++count) {
      const Step& step = kChoices[choose(random_)];
      enter(gpus_.at(chance(4) ? 1 : 0));
      may_wait_ = false;
      (this->*step.action)();
      if (program_.control == WholeProgram::kTrimsUnasked) check(millpond_trim(gpu_->ordinal));
      judge(core::concat("step ", count, ", ", step.name, ": "));
    }
    finish();
  }

 private:
  struct Step {
    int weight;
    const char* name;
    void (Player::*action)();
  };

  std::size_t below(std::size_t bound) { return random_() % bound; }
  bool chance(std::size_t one_in) { return below(one_in) == 0; }
  template <class T>
  T& pick(std::vector<T>& items) {
    return items[below(items.size())];
  }
  template <class T>
  T take(std::vector<T>& items) {
    std::swap(pick(items), items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }
  Party any_party() { return static_cast<Party>(below(kParties)); }
  ActorRef actor_for(Party party) {
    ActorRef actor = pick(gpu_->actors);
    while (!actor->is_open_to(party)) actor = pick(gpu_->actors);
    return actor;
  }
  Bytes random_size() {
    if (chance(2)) return Bytes{1} << (10 + 4 * below(5));
    return static_cast<Bytes>(std::exp2(std::uniform_real_distribution(6.0, 27.0)(random_)));
  }

  // ---- Beginning, judging and ending

  void start() {
    sim::reset({.capacity = 1024 * core::kGiB,
                .pace = static_cast<sim::Pace>(below(3)),
                .seed = program_.seed,
                .events_lie = program_.control == WholeProgram::kEventsLie});
    const std::string settings =
        core::concat("visible=off,driver=", MILLPOND_SIM_PATH,
                     program_.control == WholeProgram::kWaitsOn ? ",waits=on" : "",
                     program_.control == WholeProgram::kUnseenLaunches ? ",native=off" : "");
    setenv("MILLPOND", settings.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    check(millpond_install_tap());
    libraries_ = {library_named("first"), library_named("second")};
    check(millpond_claim_streams(program_invocation_short_name, libraries_[kFirst]));
    driver("cuInit", 0U);
    for (int ordinal = 0; ordinal < 2; ++ordinal) {
      SimulatedGpu& gpu = gpus_.at(ordinal);
      gpu.ordinal = ordinal;
      open_context(gpu);
      if (program_.has_room()) continue;
      chance(2) ? gpu.limit = 256 * kMiB << below(3)
                : gpu.first_librarys_limit = 128 * kMiB << below(3);
      if (program_.control == WholeProgram::kLimitsUnset) continue;
      check(millpond_set_limit(ordinal, gpu.limit));
      check(millpond_set_library_limit(ordinal, libraries_[kFirst], gpu.first_librarys_limit));
    }
    has_one_library_ = chance(4);
  }

  void open_context(SimulatedGpu& gpu) {
    driver("cuDevicePrimaryCtxRetain", &gpu.context, gpu.ordinal);
    enter(gpu);
    add_actor(Actor::kLegacy, reinterpret_cast<cu::Stream>(cu::kLegacyStream));
    if (chance(3)) add_per_thread_actor();
  }

  void enter(SimulatedGpu& gpu) { driver("cuCtxSetCurrent", (gpu_ = &gpu)->context); }

  void judge(const std::string& where) {
    for (const std::string& rule : sim::take_violations())
      note_fault(verdict_, Verdict::kSafety, where + rule);
    const sim::Delays delays = sim::take_delays();
    if (!program_.has_room()) return check_limits(where);
    if (delays.added_orders > 0) {
      note_fault(verdict_, Verdict::kNoAddedOrder,
                 where + "a kernel waits for work that the program did not order before it");
    }
    if (!may_wait_ && !delays.host_waits.empty()) {
      note_fault(verdict_, Verdict::kNoAddedWait, where + delays.host_waits.front());
    }
  }

  void check_limits(const std::string& where) {
    if (stats(gpu_->ordinal).peak_held_bytes > gpu_->limit) {
      note_fault(verdict_, Verdict::kLimits, where + "the pool held more than its limit");
    }
  }

  /// The pool has grown for the first library's block. With no other library, all that it holds is
  /// on that one's account, and only pages that no trim can free may be above the limit.
  void check_library_limit() {
    const Bytes held = stats(gpu_->ordinal).held_bytes;
    if (!has_one_library_ || held <= gpu_->first_librarys_limit || is_capturing_) return;
    check(millpond_trim(gpu_->ordinal));
    if (stats(gpu_->ordinal).held_bytes + 2 * core::kLargePage < held) {
      note_fault(verdict_, Verdict::kLimits,
                 "the pool grew past a library's limit beside idle pages");
    }
  }

  void finish() {
    for (SimulatedGpu& gpu : gpus_) {
      enter(gpu);
      verdict_.held.at(gpu.ordinal) =
          std::max(gpu.peak_before_resets, stats(gpu.ordinal).peak_held_bytes);
      verdict_.model.at(gpu.ordinal) = gpu.model.peak();
      drop_everything();
      check(millpond_trim(gpu.ordinal));
      if (sim::census(gpu.ordinal).bytes != 0)
        note_fault(verdict_, Verdict::kSafety, "memory was left after the last trim");
    }
    may_wait_ = true;
    judge("at the end: ");
  }

  void drop_everything() {
    while (!gpu_->blocks.empty()) free_block(take(gpu_->blocks));
    while (!gpu_->graphs.empty()) drop_graph();
    while (!gpu_->native_blocks.empty()) driver("cuMemFree_v2", take(gpu_->native_blocks));
    while (!pinned_.empty()) check(millpond_pinned_free(take(pinned_)));
  }

  // ---- Streams

  ActorRef add_actor(Actor::Kind kind, cu::Stream handle) {
    auto actor = std::make_shared<Actor>(Actor{++actors_made_, kind, handle});
    actor->began = ++clock_;
    gpu_->actors.push_back(actor);
    const auto is_predecessor = [&](const ActorRef& one) { return one->handle == handle; };
    const auto predecessor =
        std::ranges::find_if(gpu_->ended.rbegin(), gpu_->ended.rend(), is_predecessor);
    if (predecessor == gpu_->ended.rend()) return actor;
    // Stock knows a stream by its handle. Done safely, that waits for what can have used its
    // memory.
    for (const Party party : {kFirst, kSecond}) {
      StockModel::Awaited awaited = work_since((*predecessor)->began, party);
      awaited.push_back((*predecessor)->work());
      gpu_->model.bequeath({party, (*predecessor)->number}, {party, actor->number}, awaited);
    }
    return actor;
  }

  /// Of the streams on which the library has launched something since that time.
  StockModel::Awaited work_since(int time, Party party, const Actor* except = nullptr) {
    StockModel::Awaited awaited;
    for (const auto* actors : {&gpu_->actors, &gpu_->ended}) {
      for (const ActorRef& actor : *actors) {
        if (actor.get() != except && actor->last_launch.at(party) > time)
          awaited.push_back(actor->work());
      }
    }
    return awaited;
  }

  ActorRef add_per_thread_actor() {
    check(millpond_begin_unkept_use(gpu_->ordinal));  // As an adapter does.
    return add_actor(Actor::kPerThread, reinterpret_cast<cu::Stream>(cu::kPerThreadStream));
  }

  ActorRef new_stream() {
    const auto kind = chance(6)   ? Actor::kGreen
                      : chance(2) ? Actor::kBlocking
                                  : Actor::kNonBlocking;
    cu::Stream handle = nullptr;
    if (kind != Actor::kGreen) {
      driver("cuStreamCreate", &handle, kind == Actor::kBlocking ? 0 : cu::kStreamNonBlocking);
    } else {
      if (gpu_->green == nullptr)
        driver("cuGreenCtxCreate", &gpu_->green, nullptr, gpu_->ordinal, 1U);
      driver("cuGreenCtxStreamCreate", &handle, gpu_->green, cu::kStreamNonBlocking, 0);
    }
    const ActorRef actor = add_actor(kind, handle);
    actor->is_private = kind == Actor::kNonBlocking && chance(2);
    if (!actor->is_private) millpond_expose_stream(handle, 0);
    return actor;
  }

  void start_stream() {
    if (gpu_->actors.size() < 7) new_stream();
  }

  void end(const ActorRef& actor) {
    actor->last_work = sim::work_on(actor->handle);
    if (actor->can_end()) driver("cuStreamDestroy_v2", actor->handle);
    std::erase(gpu_->actors, actor);
    gpu_->ended.push_back(actor);
  }

  void end_any_stream() {
    if (const ActorRef actor = pick(gpu_->actors); actor->can_end()) end(actor);
  }

  void stall() {
    if (chance(3)) return sim::end_stalls();
    const ActorRef actor = chance(2) && gpu_->actors.size() < 7 ? new_stream() : pick(gpu_->actors);
    sim::stall(actor->handle);
    actor->last_launch.at(actor->is_private ? kFirst : any_party()) = ++clock_;
  }

  void let_time_pass() {
    for (const auto* actors : {&gpu_->actors, &gpu_->ended}) {
      for (const ActorRef& actor : *actors) {
        if (!chance(3)) sim::finish(actor->work());
      }
    }
  }

  // ---- Blocks

  void launch(Party party, Actor& actor, const LiveBlock& block) {
    sim::touch(actor.handle, block.range, block.owner);
    actor.last_launch.at(party) = ++clock_;
  }

  std::optional<LiveBlock> new_block(Party party, const ActorRef& home, Bytes size, int pool = 0) {
    if (pool <= 0) {
      for (const sim::WorkRef& read : std::exchange(home->rejoins.at(party), {}))
        sim::follow(home->handle, read);
    }
    const Bytes held = stats(gpu_->ordinal).held_bytes;
    void* pointer = nullptr;
    const millpond_status status =
        millpond_allocate(gpu_->ordinal, size, home->handle, libraries_.at(party), &pointer);
    if (status == MILLPOND_OUT_OF_MEMORY && !program_.has_room()) return {};
    check(status);
    if (stats(gpu_->ordinal).held_bytes > held) check_library_limit();
    LiveBlock block{
        {reinterpret_cast<core::Address>(pointer), size}, sim::new_owner(), party, home};
    block.in_model = gpu_->model.allocate({party, home->number, pool}, size);
    launch(party, *home, block);
    block.written = sim::work_on(home->handle);
    return block;
  }

  Party allocating_party() { return has_one_library_ ? kFirst : any_party(); }

  void allocate() {
    const Party party = allocating_party();
    const bool is_tagged = chance(16);
    check(millpond_set_tag(is_tagged ? kTag : nullptr));
    has_tag_ = has_tag_ || is_tagged;
    const ActorRef home = actor_for(party);
    if (auto block = new_block(party, home, random_size(), is_tagged ? kTaggedPool : 0))
      gpu_->blocks.push_back(*block);
    check(millpond_set_tag(nullptr));
  }

  void free_block(const LiveBlock& block) {
    StockModel::Awaited awaited;
    if (block.handed_over > 0)
      awaited = work_since(block.handed_over, block.recipient(), block.home.get());
    for (const ActorRef& actor : block.recorded) {
      if (actor == block.home) continue;
      awaited.push_back(actor->work());
      // PyTorch records an event on each of those, the legacy stream too.
      if (block.is_recorded_on_legacy && actor->kind == Actor::kLegacy)
        sim::allow_order(actor->handle, actor->handle);
    }
    gpu_->model.free(block.in_model, std::move(awaited));
    check(millpond_free(block.pointer()));
  }

  void free() {
    if (!gpu_->blocks.empty()) free_block(take(gpu_->blocks));
  }

  void read_recorded() {
    if (gpu_->blocks.empty()) return;
    LiveBlock& block = pick(gpu_->blocks);
    const ActorRef reader = actor_for(block.party);
    sim::follow(reader->handle, block.written);
    check(millpond_record_stream(block.pointer(), reader->handle));
    block.recorded.push_back(reader);
    block.is_recorded_on_legacy = block.is_recorded_on_legacy || reader->kind == Actor::kLegacy;
    launch(block.party, *reader, block);
  }

  void read_unrecorded() {
    if (gpu_->blocks.empty()) return;
    const LiveBlock& block = pick(gpu_->blocks);
    const ActorRef reader = actor_for(block.party);
    sim::follow(reader->handle, block.written);
    launch(block.party, *reader, block);
    block.home->rejoins.at(block.party).push_back(sim::work_on(reader->handle));
  }

  /// A hand-over asks that the consumer follow the producer, as DLPack has it, and also the block's
  /// own stream and its recorded ones.
  void hand_to(LiveBlock& block, const ActorRef& consumer) {
    const ActorRef producer =
        block.home->last_work || chance(4) ? actor_for(block.party) : block.home;
    std::vector<ActorRef> writers = block.recorded;
    writers.push_back(block.home);
    for (const ActorRef& writer : writers) {
      if (writer->last_work) sim::follow(consumer->handle, writer->last_work);
    }
    if (producer != consumer) sim::allow_order(producer->handle, producer->handle);
    writers.insert(writers.begin(), producer);
    for (const ActorRef& writer : writers) {
      if (!writer->last_work && writer != consumer)
        sim::allow_order(consumer->handle, writer->handle);
    }
    int is_pooled = 0;
    check(millpond_lend_between(gpu_->ordinal, block.pointer(), producer->handle, consumer->handle,
                                libraries_.at(block.party), 0, 0, &is_pooled));
    if (block.handed_over == 0) block.handed_over = ++clock_;
    block.recorded.push_back(consumer);
    launch(block.recipient(), *consumer, block);
  }

  void hand_over() {
    if (gpu_->blocks.empty()) return;
    LiveBlock& block = pick(gpu_->blocks);
    hand_to(block, actor_for(block.recipient()));
  }

  /// The recipient uses a block on any of its streams, and tells nobody.
  void use_as_recipient() {
    for (const LiveBlock& block : gpu_->blocks) {
      if (block.handed_over == 0 || chance(2)) continue;
      const ActorRef reader = actor_for(block.recipient());
      sim::follow(reader->handle, block.written);
      launch(block.recipient(), *reader, block);
    }
  }

  /// One library makes frame after frame for the other.
  void pass_frames() {
    const Party party = allocating_party();
    const ActorRef home = actor_for(party);
    const ActorRef consumer = chance(2) && !home->is_private ? home : actor_for(kSecond);
    const Bytes size = random_size();
    const bool keeps_pace = chance(2);
    for (std::size_t left = 2 + below(24); left > 0; --left) {
      std::optional<LiveBlock> frame = new_block(party, home, size);
      if (!frame) return;
      hand_to(*frame, consumer);
      free_block(*frame);
      if (keeps_pace) sim::finish(consumer->work());
    }
  }

  /// Each request has a stream of its own, or a thread of its own with that thread's stream.
  void serve_requests() {
    const Bytes size = random_size();
    const auto serve = [&](const ActorRef& actor) {
      const Party party = actor->is_private ? kFirst : allocating_party();
      if (const auto block = new_block(party, actor, size)) free_block(*block);
      sim::finish(actor->work());
      end(actor);
    };
    const bool has_threads =
        chance(4) && std::ranges::count(gpu_->actors, Actor::kPerThread, &Actor::kind) == 0;
    for (std::size_t left = 2 + below(12); left > 0; --left) {
      if (!has_threads) {
        serve(new_stream());
        continue;
      }
      std::thread([&] {
        enter(*gpu_);
        serve(add_per_thread_actor());
      }).join();
    }
  }

  // ---- Graphs, trims and the rest

  void capture() {
    const Party party = allocating_party();
    const ActorRef origin = actor_for(party);
    if (!origin->can_end()) return;
    const int pool = ++graphs_made_;
    if (program_.control == WholeProgram::kUnseenLaunches)
      check(millpond_begin_capture(gpu_->ordinal));
    driver("cuStreamBeginCapture_v2", origin->handle, cu::kGlobalMode);
    is_capturing_ = true;
    for (std::size_t left = 1 + below(4); left > 0; --left) {
      if (const auto block = new_block(party, origin, random_size(), pool)) free_block(*block);
      SimulatedGpu& capturing = *gpu_;
      enter(gpus_.at(below(2)));
      const ActorRef bystander = actor_for(party);
      if (bystander != origin && bystander->kind >= Actor::kNonBlocking) {
        if (auto block = new_block(party, bystander, random_size())) gpu_->blocks.push_back(*block);
      }
      enter(capturing);
    }
    is_capturing_ = false;
    cu::Graph graph = nullptr;
    cu::Graph instance = nullptr;
    driver("cuStreamEndCapture", origin->handle, &graph);
    if (program_.control == WholeProgram::kUnseenLaunches)
      check(millpond_end_capture(gpu_->ordinal));
    driver("cuGraphInstantiateWithFlags", &instance, graph, std::uint64_t{0});
    driver("cuGraphDestroy", graph);
    gpu_->graphs.push_back({instance, pool});
    if (gpu_->graphs.size() > 2) drop_graph();
  }

  void drop_graph() { driver("cuGraphExecDestroy", take(gpu_->graphs).instance); }

  void replay() {
    if (gpu_->graphs.empty()) return;
    const ActorRef actor = pick(gpu_->actors);
    driver("cuGraphLaunch", pick(gpu_->graphs).instance, actor->handle);
    actor->last_launch.at(kFirst) = ++clock_;
  }

  void trim_model() {
    gpu_->model.trim(
        [&](int pool) { return std::ranges::count(gpu_->graphs, pool, &Graph::pool) == 0; });
  }

  /// As on stock, a trim may wait if it gives something back.
  void trim() {
    const int device = chance(4) ? MILLPOND_PINNED : gpu_->ordinal;
    if (device != MILLPOND_PINNED && chance(3)) return trim_after(*pick(gpu_->actors));
    const Bytes held = stats(device).held_bytes;
    check(millpond_trim(device));
    may_wait_ = stats(device).held_bytes < held;
    if (device != MILLPOND_PINNED) trim_model();
  }

  /// The model keeps all, since what any other stream may still use stays held.
  void trim_after(const Actor& actor) {
    const bool may_hang = sim::is_stalled(actor.work());
    check(millpond_trim_after(gpu_->ordinal, actor.handle));
    if (sim::take_delays().hangs > 0 && !may_hang) {
      note_fault(verdict_, Verdict::kNoAddedWait, "a trim after one stream waited for another");
    }
  }

  void use_pinned() {
    if (pinned_.size() > below(4)) return check(millpond_pinned_free(take(pinned_)));
    void* buffer = nullptr;
    check(millpond_pinned_allocate(gpu_->ordinal, 1 + random_size() / 64, &buffer));
    const ActorRef copier = pick(gpu_->actors);
    if (copier->kind != Actor::kLegacy)
      check(millpond_pinned_record_stream(buffer, gpu_->ordinal, copier->handle, nullptr));
    pinned_.push_back(buffer);
  }

  void call_natively() {
    cu::Pointer pointer = 0;
    if (chance(3)) {
      const Bytes held = stats(gpu_->ordinal).held_bytes;
      std::size_t free = 0;
      std::size_t total = 0;
      driver("cuMemGetInfo_v2", &free, &total);
      if (free + held == total) return;  // All that is in its way is the pool's.
      if (try_driver("cuMemAlloc_v2", &pointer, free + held + 1) != cu::kOutOfMemory ||
          stats(gpu_->ordinal).held_bytes != held) {
        note_fault(verdict_, Verdict::kNoAddedWait, "a call that could not fit emptied the pool");
      }
    } else if (gpu_->native_blocks.size() > 1) {
      may_wait_ = true;
      driver("cuMemFree_v2", take(gpu_->native_blocks));
    } else {
      driver("cuMemAlloc_v2", &pointer, random_size());
      gpu_->native_blocks.push_back(pointer);
    }
  }

  void pause() {
    if (!has_tag_) return;
    may_wait_ = true;
    check(millpond_pause(&kTag, 1, MILLPOND_PAUSE_DISCARD));
    check(millpond_resume(&kTag, 1));
    for (SimulatedGpu& gpu : gpus_) gpu.model.trim([](int pool) { return pool == kTaggedPool; });
  }

  void reset() {
    if (gpu_->ordinal == 0 || program_.control == WholeProgram::kUnseenLaunches) return;
    may_wait_ = true;
    drop_everything();
    while (!gpu_->actors.empty()) end(ActorRef(gpu_->actors.back()));
    if (gpu_->green != nullptr) driver("cuGreenCtxDestroy", std::exchange(gpu_->green, nullptr));
    gpu_->peak_before_resets =
        std::max(gpu_->peak_before_resets, stats(gpu_->ordinal).peak_held_bytes);
    driver("cuDevicePrimaryCtxReset_v2", gpu_->ordinal);
    trim_model();
    gpu_->ended.clear();
    open_context(*gpu_);
  }

  const WholeProgram& program_;
  Verdict& verdict_;
  std::mt19937_64 random_;
  std::array<millpond_library, kParties> libraries_{};
  std::array<SimulatedGpu, 2> gpus_;
  SimulatedGpu* gpu_ = nullptr;
  std::vector<void*> pinned_;
  int clock_ = 0;
  int actors_made_ = 0;
  int graphs_made_ = 0;
  bool has_one_library_ = false;
  bool has_tag_ = false;
  bool is_capturing_ = false;
  bool may_wait_ = false;  ///< Stock would wait in this step too.
};

}  // namespace

Verdict run(const WholeProgram& program) {
  constexpr unsigned kMostSeconds = 60;
  void* shared =
      mmap(nullptr, sizeof(Verdict), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  auto* const verdict = new (shared) Verdict;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kMostSeconds);
    try {
      Player(program, *verdict).play();
    } catch (const std::exception& error) {
      note_fault(*verdict, Verdict::kSafety, core::concat("a call failed: ", error.what()));
    }
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  Verdict result = *verdict;
  munmap(shared, sizeof(Verdict));
  if (status != 0)
    note_fault(result, Verdict::kSafety, core::concat("it ended with status ", status));
  return result;
}

}  // namespace millpond::test
