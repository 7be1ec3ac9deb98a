#pragma once

#include <cmath>
#include <optional>
#include <random>

#include "cast.hpp"
#include "cpp/support/chooser.hpp"
#include "whole_program.hpp"

namespace millpond::test {

inline void note_fault(Verdict& verdict, Verdict::Property property, const std::string& text) {
  auto& fault = verdict.faults.at(property);
  if (!verdict.breaks(property)) text.copy(fault.data(), fault.size() - 1);
}

/// Plays one whole program. Any change to the order of its draws changes what every seed does.
class Player : Chooser {
 public:
  Player(const WholeProgram& program, Verdict& verdict)
      : Chooser(program.seed), program_(program), verdict_(verdict) {}

  void play();

 private:
  static constexpr int kTaggedPool = -1;
  static constexpr const char* kTag = "sleeper";

  struct Step {
    int weight;
    const char* name;
    void (Player::*action)();
  };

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

  // ---- Beginning, judging and ending (player.cpp)

  void start();
  void choose_limits(SimulatedGpu& gpu);
  void open_context(SimulatedGpu& gpu);
  void enter(SimulatedGpu& gpu);
  void judge(const std::string& where);
  void check_taps_books(const std::string& where);
  void check_limits(const std::string& where);
  void check_library_limit();
  void finish();
  void drop_everything();

  // ---- Streams (stream_steps.cpp)

  ActorRef add_actor(Actor::Kind kind, cu::Stream handle);
  StockModel::Awaited work_since(int time, Party party, const Actor* except = nullptr);
  ActorRef add_per_thread_actor();
  ActorRef new_stream();
  void start_stream();
  void end(const ActorRef& actor);
  void end_any_stream();
  void stall();
  void let_time_pass();

  // ---- Blocks (block_steps.cpp)

  void launch(Party party, Actor& actor, const LiveBlock& block);
  std::optional<LiveBlock> new_block(Party party, const ActorRef& home, Bytes size, int pool = 0);
  Party allocating_party();
  void allocate();
  void free_block(const LiveBlock& block);
  void free();
  void read_recorded();
  void read_unrecorded();
  void hand_to(LiveBlock& block, const ActorRef& consumer);
  void hand_over();
  void use_as_recipient();
  void pass_frames();
  void serve_requests();

  // ---- Graphs, trims and the rest (device_steps.cpp)

  void capture();
  void drop_graph();
  void replay();
  void trim_model();
  void trim();
  void trim_after(const Actor& actor);
  void use_pinned();
  void call_natively();
  void pause();
  void reset();

  // ---- Programs that spill (model_steps.cpp)

  Matrix new_matrix(Actor& actor, int rows);
  Matrix new_weight(Actor& actor);
  static void free_weight(const Matrix& weight, const Actor& actor);
  static void write(Matrix& matrix, const Actor& actor, const char* kernel,
                    bool hides_pointer = false);
  void disturb(Matrix& weight, Actor& actor);
  ActorRef take_model_over();
  void run_model();
  void drop_model();
  void offload();

  const WholeProgram& program_;
  Verdict& verdict_;
  std::array<millpond_library, kParties> libraries_{};
  std::array<SimulatedGpu, 2> gpus_;
  SimulatedGpu* gpu_ = nullptr;
  std::vector<void*> pinned_;
  int clock_ = 0;
  int actors_made_ = 0;
  int graphs_made_ = 0;
  int width_ = 0;  ///< Of the weights, which are square.
  bool has_one_library_ = false;
  bool has_small_cards_ = false;
  bool has_tag_ = false;
  bool has_tagged_weights_ = false;
  bool is_capturing_ = false;
  bool may_wait_ = false;  ///< Stock would wait in this step too.
};

}  // namespace millpond::test
