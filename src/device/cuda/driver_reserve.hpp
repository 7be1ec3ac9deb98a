#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "base/units.hpp"
#include "device/cuda/scopes.hpp"

namespace millpond::core {

/// A page that is never mapped, so that the driver can have its memory once the card is full.
/// Thread-safe.
class DriverReserve {
 public:
  explicit DriverReserve(const cu::Driver& driver) : driver_(driver) {}
  ~DriverReserve() { give_up(); }
  DriverReserve(const DriverReserve&) = delete;
  DriverReserve& operator=(const DriverReserve&) = delete;

  /// From the next `restore` on. 0 gives it up at once.
  void set_size(Bytes size) {
    size_ = size;
    if (size == 0) give_up();
  }
  /// How much of the card's free memory the next `restore` would take.
  Bytes owed() {
    const std::lock_guard guard(mutex_);
    return page_ ? 0 : size_.load();
  }

  /// False if the card has no room for it. The context is current.
  bool restore(cu::Context context, const cu::AllocationProperties& properties) {
    if (size_ == 0) return true;
    const std::lock_guard guard(mutex_);
    cu::Allocation page = 0;
    if (!page_ && driver_.cuMemCreate(&page, size_, &properties, 0) == cu::kSuccess) page_ = page;
    context_ = context;
    return page_.has_value();
  }
  /// Says whether the card has gained anything.
  bool give_up() noexcept {
    const std::lock_guard guard(mutex_);
    if (!page_) return false;
    const Relaxed scope(driver_, context_);
    driver_.cuMemRelease(*page_);
    page_.reset();
    return true;
  }

  /// Makes a call of the driver's, and again without the reserve if the card is too full for it.
  template <class... Parameters, class... Arguments>
  cu::Result call(cu::Result (*function)(Parameters...), Arguments... arguments) {
    const cu::Result result = function(arguments...);
    return result == cu::kOutOfMemory && give_up() ? function(arguments...) : result;
  }

 private:
  const cu::Driver& driver_;
  std::atomic<Bytes> size_ = 0;
  std::mutex mutex_;
  std::optional<cu::Allocation> page_;
  cu::Context context_ = nullptr;
};

}  // namespace millpond::core
