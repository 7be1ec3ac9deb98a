#pragma once

#include "millpond/pause.h"
#include "policy/pressure.hpp"
#include "policy/settling.hpp"
#include "pool/staging.hpp"
#include "pool/usage.hpp"

namespace millpond::core {

/// Whether this thread's requests may spill, where the settings allow that.
inline thread_local constinit bool may_spill = true;

/// A kernel or a copy that is about to be queued.
struct Submission {
  std::optional<StreamHandle> stream;  ///< Empty unless it is one of the pool's own context.
  std::span<const Access> accesses;
  bool is_opaque = false;  ///< It may also write memory that it does not name.
};

/// A matrix that a product reads.
struct Operand {
  Range extent;
  Bytes used = 0;   ///< The part of that in the matrix.
  float reuse = 1;  ///< How often the product needs each element.
};

/// What a pool knows of a job that is larger than its room: the bound on the host, what the job
/// uses, and what that costs. `SlowPath` has the moves made, and `Pool` supplies the stages.
class Spilling : Parts {
 public:
  /// Whether any pool looks at submissions.
  static bool is_any_watching() { return watchers_.load(std::memory_order_acquire) > 0; }

  Spilling(const Parts& parts, Bytes limit) : Parts(parts) { set_limit(limit); }
  ~Spilling() { set_watching(false); }
  Spilling(const Spilling&) = delete;
  Spilling& operator=(const Spilling&) = delete;

  Usage& usage() { return usage_; }
  Staging& staging() { return staging_; }
  Pressure& pressure() { return pressure_; }

  // ---- The bound

  void set_limit(Bytes limit) WITHOUT_LOCK;
  [[nodiscard]] Bytes limit() const NEEDS_LOCK { return limit_; }
  /// The pages that are on the host for want of room, and not by `offload`.
  [[nodiscard]] Bytes spilled() const NEEDS_LOCK { return pages_.on_host() - pages_.offloaded(); }
  /// Empty if this thread's request may not spill.
  [[nodiscard]] std::optional<Bytes> room_on_host() const NEEDS_LOCK;
  /// These two enclose the making of host pages, so that threads cannot pass the limit together.
  void begin_spill(Bytes size) NEEDS_LOCK { arriving_ += size; }
  void end_spill(Bytes size) NEEDS_LOCK { arriving_ -= size; }

  // ---- What the pool tells it

  /// `room` is the most that the pool can hold.
  void note_growth(Range fresh, Bytes room) NEEDS_LOCK;
  /// More has gone to the host.
  void note_spill() NEEDS_LOCK;
  void note_standstill() NEEDS_LOCK;
  void note_move(Bytes bytes, Time copying, Time taken) NEEDS_LOCK;
  /// Asking the libraries for memory may collect their garbage, which takes long.
  [[nodiscard]] bool is_time_to_ask_others() const NEEDS_LOCK {
    return device_.now() >= next_asking_;
  }
  void note_asking_others() NEEDS_LOCK { next_asking_ = device_.now() + tuning_.spill.calm_time; }

  // ---- Submissions. Hold a passage of the submission gate.

  [[nodiscard]] bool is_watching() const { return is_watching_.load(std::memory_order_acquire); }
  /// Encloses the driver's call.
  class Submitting {
   public:
    Submitting(Spilling& spilling, const Submission& submission) WITHOUT_LOCK
        : spilling_(spilling),
          stream_(submission.stream),
          is_hazard_(spilling.is_watching() && spilling.note(submission)) {}
    ~Submitting();
    Submitting(const Submitting&) = delete;
    Submitting& operator=(const Submitting&) = delete;

   private:
    Spilling& spilling_;
    const std::optional<StreamHandle> stream_;
    const bool is_hazard_;
  };
  /// Those of the operands that a copy would serve.
  [[nodiscard]] std::vector<Range> worth_staging(std::span<const Operand> operands) const
      NEEDS_LOCK;
  /// Gives the address at which the product is to read each operand. With no stream, it is its own.
  void begin_product(Staging::Product& product, const StreamRef& stream,
                     std::span<const Operand> operands, std::span<Address> addresses) NEEDS_LOCK;

  // ---- Looking now and then at whether pages should move

  [[nodiscard]] bool needs_looks() const {
    return next_look_.load(std::memory_order_relaxed) != kNever;
  }
  [[nodiscard]] bool is_look_due() const {
    return needs_looks() && device_.now().count() >= next_look_;
  }
  /// With `is_needed`, another follows in time.
  void note_look(bool is_needed) NEEDS_LOCK;

  /// Says once how much was lacking, if anything was. It takes no lock, since the exit calls it.
  void warn() WITHOUT_LOCK;
  [[nodiscard]] millpond_spill_stats stats(Bytes spare) const NEEDS_LOCK;

 private:
  static constexpr Time::rep kNever = Time::max().count();

  void set_watching(bool is_watching) NOT_ANALYSED;
  void watch() NEEDS_LOCK;
  /// Says whether it has begun a hazard.
  bool note(const Submission& submission) WITHOUT_LOCK;
  void note_use(Block& block, const Access& access, bool is_staged) NEEDS_LOCK;
  [[nodiscard]] const Block* block_to_stage(const Operand& operand) const NEEDS_LOCK;

  static inline std::atomic<int> watchers_ = 0;

  Usage usage_{*this};
  Staging staging_{*this};
  Pressure pressure_{tuning_.spill};
  std::atomic<bool> is_watching_ = false;
  std::atomic<Time::rep> next_look_ = kNever;
  /// The blocks that the present submission names, each with the page at which it does.
  std::vector<std::pair<const Block*, Bytes>> entered_ GUARDED;
  Bytes limit_ GUARDED = 0;
  Bytes arriving_ GUARDED = 0;
  Bytes watched_peak_ GUARDED = 0;
  Settling settling_ GUARDED;
  Time next_asking_ GUARDED{};
  std::atomic<Bytes> peak_spilled_ = 0;
  std::atomic<bool> has_warned_ = false;

  Bytes direct_ GUARDED = 0;
  Bytes traffic_since_look_ GUARDED = 0;
  Bytes moved_ GUARDED = 0;
  Time copying_ GUARDED{};
  Time moving_ GUARDED{};
};

}  // namespace millpond::core
