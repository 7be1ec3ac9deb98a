#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "device/cuda/driver.hpp"
#include "gpus/capture_gate.hpp"
#include "gpus/submission_gate.hpp"
#include "gpus/submissions.hpp"

namespace millpond::core {

/// The owner of what holds for all of a process's GPUs at once: the driver's start, the life of
/// each primary context, the captures, and what is known of the program's streams. It calls the
/// driver under no lock, since that may call the tap. Thread-safe.
///
/// A pool that is no GPU's has one of its own, whose driver never starts.
class Gpus {
 public:
  static constexpr std::size_t kMost = 62;
  /// How many of the program's streams the pools hear of.
  enum class Sight : std::uint8_t {
    kNamed,    ///< Those that its calls name. It has not asked for the tap.
    kTapped,   ///< All that are made, and all captures.
    kPartial,  ///< Any may be unknown: the tap is off or has failed, or fence=context says so.
  };

  struct Context {
    cu::Context handle = nullptr;
    int gpu = 0;
  };

  /// Whether any stream of the process may be waiting for another process.
  static inline std::atomic<bool> all_streams_may_stall = false;

  /// The process's, which is never destroyed.
  static Gpus& get();

  /// Starts the driver at `path`, unless one is started. Throws in a fork of a process that had.
  const cu::Driver& start_driver(const std::string& path);
  [[nodiscard]] bool has_driver() const { return driver_ != nullptr; }

  /// Null if it is not active. The pools' events work only in this context, so it is retained:
  /// only a reset ends it.
  cu::Context primary_context(const cu::Driver& driver, int gpu);
  /// Throws if the thread has none.
  static Context current_context(const cu::Driver& driver);
  /// The GPU is about to be reset.
  void forget_primary_context(int gpu) { primary_contexts_.at(gpu) = nullptr; }

  /// Blocks until all of the device's work so far is complete. Throws during a capture.
  void wait_for_work(Device& device) WITHOUT_LOCK;

  CaptureGate& gate() { return *gate_; }
  Submissions& submissions() { return *submissions_; }
  SubmissionGate& submission_gate() { return submission_gate_; }

  /// The program has made a context of its own, whose work no event of a pool covers.
  void note_other_context() { has_other_contexts_ = true; }
  [[nodiscard]] bool has_other_contexts() const { return has_other_contexts_; }

  [[nodiscard]] Sight sight() const { return sight_.load(std::memory_order_relaxed); }
  /// kPartial is for good.
  void set_sight(Sight sight);

  /// For a forked child, whose copies of the locks may be held by threads that it lacks.
  void forget_parents_state();

 private:
  std::atomic<const cu::Driver*> driver_ = nullptr;
  bool is_inherited_ = false;
  std::array<std::atomic<cu::Context>, kMost> primary_contexts_{};
  std::atomic<Sight> sight_ = Sight::kNamed;
  std::unique_ptr<CaptureGate> gate_ = std::make_unique<CaptureGate>();
  std::unique_ptr<Submissions> submissions_ = std::make_unique<Submissions>();
  SubmissionGate submission_gate_;
  std::atomic<bool> has_other_contexts_ = false;
  std::vector<std::shared_ptr<const void>> parents_objects_;
};

}  // namespace millpond::core
