#include "intercept/state.hpp"

#include <atomic>
#include <memory>

#include "gpus/gpus.hpp"

namespace millpond::intercept {
namespace {

std::atomic<core::NativeMode> chosen_mode = core::NativeMode::kOff;
std::atomic<bool> is_proven = false;
std::atomic<const std::string*> failure = nullptr;

}  // namespace

millpond_tap_state state() {
  if (failure != nullptr) return MILLPOND_TAP_FAILED;
  if (chosen_mode == core::NativeMode::kOff) return MILLPOND_TAP_OFF;
  return is_proven ? MILLPOND_TAP_IN_FORCE : MILLPOND_TAP_WAITING;
}

std::string reason_for_failure() { return failure != nullptr ? *failure : ""; }

bool serves_from_pool() { return chosen_mode == core::NativeMode::kPool && is_in_force(); }

void note_waiting(core::NativeMode mode) { chosen_mode = mode; }

void note_proven() {
  is_proven = true;
  core::Gpus::get().set_sight(core::Gpus::Sight::kTapped);
}

void note_failure(const std::string& reason) {
  const auto* const text = new std::string(reason);
  const std::string* none = nullptr;
  if (!failure.compare_exchange_strong(none, text)) delete text;
  core::Gpus::get().set_sight(core::Gpus::Sight::kPartial);
  core::Gpus::get().submissions().note_some_are_unseen();
}

}  // namespace millpond::intercept
