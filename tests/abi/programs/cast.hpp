#pragma once

#include <dlfcn.h>

#include <map>
#include <set>
#include <stdexcept>
#include <utility>

#include "millpond/millpond.hpp"
#include "stock_model.hpp"

/// The streams and blocks of a whole program, as the program itself knows them.
namespace millpond::test {

/// Calls the driver as a library would, and so through the tap.
template <class... Arguments>
cu::Result try_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen(MILLPOND_SIM_PATH, RTLD_NOW);
  return reinterpret_cast<cu::Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}
template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  if (try_driver(name, arguments...) != cu::kSuccess) throw std::runtime_error(name);
}

/// The first is like PyTorch: it has streams that the second never learns of.
enum Party : std::uint8_t { kFirst, kSecond, kParties };

struct Actor {
  enum Kind : std::uint8_t { kLegacy, kPerThread, kBlocking, kNonBlocking, kGreen };

  [[nodiscard]] bool is_open_to(Party party) const { return party == kFirst || !is_private; }
  [[nodiscard]] bool can_end() const { return kind > kPerThread; }
  [[nodiscard]] sim::WorkRef work() const { return last_work ? last_work : sim::work_on(handle); }
  void rejoin(Party party) {
    for (const sim::WorkRef& read : std::exchange(rejoins.at(party), {})) sim::follow(handle, read);
  }

  int number;  ///< Never reused, unlike the handle.
  Kind kind;
  cu::Stream handle;
  bool is_private = false;
  int began = 0;  ///< These are times on the program's clock.
  std::array<int, kParties> last_launch{};
  sim::WorkRef last_work;  ///< Null until it has ended.
  /// Unrecorded reads that it must follow before each library's next allocation, as on stock.
  std::array<std::vector<sim::WorkRef>, kParties> rejoins;
};
using ActorRef = std::shared_ptr<Actor>;

struct LiveBlock {
  core::Range range;
  std::uint64_t owner;
  Party party;
  ActorRef home;
  sim::WorkRef written;
  StockModel::Block in_model;
  std::vector<ActorRef> recorded;
  bool is_recorded_on_legacy = false;
  int handed_over = 0;  ///< When the other library first got it.

  [[nodiscard]] void* pointer() const { return reinterpret_cast<void*>(range.begin); }
  [[nodiscard]] Party recipient() const { return party == kFirst ? kSecond : kFirst; }
};

/// An array whose contents the simulated kernels follow.
struct Matrix {
  core::Range range;
  std::uint64_t owner;
  std::uint64_t value = 0;

  [[nodiscard]] void* pointer() const { return reinterpret_cast<void*>(range.begin); }
};

struct Graph {
  cu::Graph instance;
  int pool;
};

struct SimulatedGpu {
  int ordinal = 0;
  cu::Context context = nullptr;
  cu::GreenContext green = nullptr;
  std::vector<ActorRef> actors;
  std::vector<ActorRef> ended;
  std::vector<LiveBlock> blocks;
  std::vector<core::Range> native_blocks;
  std::vector<Graph> graphs;
  std::vector<Matrix> weights;
  sim::WorkRef models_work;  ///< All so far on the weights.
  StockModel model;
  Bytes peak_before_resets = 0;
  Bytes limit = core::kUnlimited;
  Bytes first_librarys_limit = core::kUnlimited;
};

}  // namespace millpond::test
