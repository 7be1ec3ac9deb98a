#pragma once

#include <functional>
#include <string>

#include "gpus/gpus.hpp"
#include "heap/lanes.hpp"
#include "inspect/report.hpp"

namespace millpond::core {

/// What the process around a pool tells it, and hears from it.
struct Surroundings {
  /// Asks other processes to leave `growth` bytes free on the device, and says whether to try
  /// again. It may block, so it is called with the pool unlocked. It lives until its request ends,
  /// and other askers hold back meanwhile.
  using Appeal = std::function<bool(Bytes growth)>;

  int device = 0;
  std::shared_ptr<Gpus> gpus = std::make_shared<Gpus>();
  NameOf name_of = [](Library) { return "a library"; };
  /// Empty if there is nobody to ask.
  std::function<Appeal()> begin_appeal = [] { return nullptr; };

  // These are called with the pool unlocked.

  /// The process's other GPUs that are in use.
  std::function<std::vector<Device*>()> other_gpus = [] { return std::vector<Device*>(); };
  /// Asks libraries to free what they can.
  std::function<void()> ask_for_memory = [] {};
  /// Adds what only the process knows: shared bytes, memory outside the pool, and other processes.
  std::function<void(Inventory&)> add_to_report = [](Inventory&) {};
  /// The name of a library that needs each block in one physical piece, or null.
  std::function<const char*()> transport = [] { return nullptr; };
  /// Whether a device other than a GPU may have pinned pages without the pool's knowledge.
  std::function<bool()> has_dma_device = [] { return false; };
  std::function<Site()> current_site = [] { return nullptr; };
  std::function<void(const std::string& description)> on_overrun = [](const std::string&) {};
  /// Before a request's error is thrown.
  std::function<void(const std::string& report)> on_failure = [](const std::string&) {};
  /// Before the pool's first memory. Threads that race there may each call it.
  std::function<void()> on_start = [] {};
  /// Once, if this machine cannot give the pool memory in the usual way.
  std::function<void(const std::string& fallback)> on_fallback = [](const std::string&) {};
};

}  // namespace millpond::core
