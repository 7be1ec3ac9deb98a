#pragma once

#include <atomic>
#include <mutex>

#include "base/thread_scope.hpp"

namespace millpond::core {

/// Holds every thread's kernels and copies back while pages move, and its other calls that a move
/// would disturb. Thread-safe.
///
/// Each side sets its own flag and then reads the other's, so these accesses must be sequentially
/// consistent.
class SubmissionGate {
  using Inside = ThreadScope<struct InsideSubmissionGate>;

 public:
  /// Encloses a submission, and blocks while the gate is closed. Passages nest. Take the first
  /// before a pool's lock.
  class Passage {
   public:
    explicit Passage(SubmissionGate& gate) : gate_(Inside::is_active() ? nullptr : gate.enter()) {}
    ~Passage() {
      if (gate_ != nullptr) --gate_->passing_;
    }
    Passage(const Passage&) = delete;
    Passage& operator=(const Passage&) = delete;

   private:
    SubmissionGate* const gate_;
    const Inside inside_;
  };

  /// Closes the gate to other threads. A thread that waits there may have an interpreter's lock, so
  /// this one must not ask for that meanwhile.
  class Closure {
   public:
    explicit Closure(SubmissionGate& gate) : gate_(gate), alone_(gate.closing_) {
      gate_.is_closed_ = true;
    }
    ~Closure() {
      gate_.is_closed_ = false;
      gate_.is_closed_.notify_all();
    }
    Closure(const Closure&) = delete;
    Closure& operator=(const Closure&) = delete;

    /// Whether the submissions that had passed have all reached the driver.
    [[nodiscard]] bool is_clear() const { return gate_.passing_ == 0; }

   private:
    SubmissionGate& gate_;
    const std::lock_guard<std::mutex> alone_;
    const Inside inside_;
  };

  /// Such a thread cannot close the gate.
  static bool is_this_thread_inside() { return Inside::is_active(); }
  /// A forked child lacks the thread that would open it.
  void open_in_child() { is_closed_ = false; }

 private:
  SubmissionGate* enter() {
    for (++passing_; is_closed_; ++passing_) {
      --passing_;
      is_closed_.wait(true);
    }
    return this;
  }

  std::atomic<int> passing_ = 0;
  std::atomic<bool> is_closed_ = false;
  std::mutex closing_;
};

}  // namespace millpond::core
