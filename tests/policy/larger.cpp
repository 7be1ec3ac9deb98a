// Replays the files of benchmarks/record_launches.py on a simulated GPU that is too small.
//
// usage: larger SHARE [VARIANT] < FILE, where the limit is that share of the live peak. It prints
// each step's traffic that no computation hides, in passes of the lacking bytes over the link.
#include <iostream>
#include <sstream>

#include "device/cuda/cuda_device.hpp"
#include "pool/pool.hpp"
#include "sim/sim.hpp"

namespace {

using namespace millpond;        // NOLINT(google-build-using-namespace)
using namespace millpond::core;  // NOLINT(google-build-using-namespace)

constexpr StreamHandle kStream = StreamHandle::kLegacy;
/// Attention reads its inputs again for each block of queries.
constexpr float kPassesOfAttention = 8;

const std::map<std::string, void (*)(SpillTuning&)> kVariants{
    {"watch_from_share = 1", [](SpillTuning& tuning) { tuning.watch_from_share = 1; }},
    {"submissions_in_stretch = 10",
     [](SpillTuning& tuning) { tuning.submissions_in_stretch = 10; }},
    {"rows_per_pass = 100000", [](SpillTuning& tuning) { tuning.rows_per_pass = 1e5; }},
    {"reread_passes = 1", [](SpillTuning& tuning) { tuning.reread_passes = 1; }},
    {"staged_passes = 1", [](SpillTuning& tuning) { tuning.staged_passes = 1; }},
    {"fading_pauses = 1000000", [](SpillTuning& tuning) { tuning.fading_pauses = 1e6; }},
    {"halving_passes = 8", [](SpillTuning& tuning) { tuning.halving_passes = 8; }},
    {"least_passes = 0", [](SpillTuning& tuning) { tuning.least_passes = 0; }},
    {"young_passes = 0", [](SpillTuning& tuning) { tuning.young_passes = 0; }},
    {"outlived_share = 1000", [](SpillTuning& tuning) { tuning.outlived_share = 1000; }},
    {"swap_passes = 0", [](SpillTuning& tuning) { tuning.swap_passes = 0; }},
    {"swap_factor = 1", [](SpillTuning& tuning) { tuning.swap_factor = 1; }},
    {"traffic_between_looks = 16 GiB",
     [](SpillTuning& tuning) { tuning.traffic_between_looks = 16 * kGiB; }},
    {"calm_passes = 1", [](SpillTuning& tuning) { tuning.calm_passes = 1; }},
    {"stage_operands = 1", [](SpillTuning& tuning) { tuning.stage_operands = 1; }}};

Bytes peak_live(const std::vector<std::string>& lines) {
  std::map<int, Bytes> sizes;
  Bytes live = 0;
  Bytes peak = 0;
  for (const std::string& line : lines) {
    std::istringstream words(line.substr(1));
    int array = 0;
    if (line[0] == 'a' && words >> array >> sizes[array])
      peak = std::max(peak, live += sizes[array]);
    if (line[0] == 'f' && words >> array) live -= sizes[array];
  }
  return peak;
}

class Replay {
 public:
  Replay(const Tuning& tuning, Bytes limit, Bytes lacking)
      : tuning_(tuning),
        lacking_(lacking),
        pool_(make_cuda_device(driver_, 0), {.spill = Limit(kUnlimited / 4)},
              {.on_fallback = [](auto&) {}}, tuning) {
    pool_.device().enter();
    pool_.gpus().submissions().note_all_are_seen();
    pool_.set_limit(limit);
  }

  void play(char kind, std::istringstream words) {
    int array = 0;
    if (Bytes size = 0; kind == 'a' && words >> array >> size) {
      arrays_[array] = {pool_.allocate(size, kStream, 0), size};
    }
    if (kind == 'f' && words >> array) pool_.free(arrays_.extract(array).mapped().begin);
    if (kind == 'k') run_kernel(words);
    if (kind == 'p') multiply(words);
    if (kind == 's') end_step();
  }

 private:
  void run_kernel(std::istringstream& words) {
    bool rereads = false;
    words >> rereads;
    std::vector<Access> accesses;
    for (int array = 0; words >> array;) {
      accesses.push_back({.address = arrays_.at(array).begin, .is_reread = rereads});
    }
    pool_.look_at_spilled();
    const Spilling::Submitting submitting(pool_.spilling(), {kStream, accesses});
    for (const Access& access : accesses) {
      direct_ += share_of(pool_.bytes_on_host(access.address), rereads ? kPassesOfAttention : 1);
    }
  }

  void multiply(std::istringstream& words) {
    std::array<Operand, 2> operands;
    int array = 0;
    for (Operand& operand : operands) {
      words >> array >> operand.reuse;
      operand.extent = arrays_.at(array);
      operand.used = operand.extent.size;
    }
    words >> array;
    std::optional<Pool::Product> product;
    if (pool_.spilling().is_watching())
      product.emplace(pool_, kStream, operands, arrays_.at(array).begin);
    direct_ += pool_.bytes_on_host(arrays_.at(array).begin);
    for (std::size_t index = 0; product && index < operands.size(); ++index) {
      const float passes = std::max(1.0F, operands.at(index).reuse / SpillTuning().rows_per_pass);
      direct_ += share_of(pool_.bytes_on_host(product->addresses().at(index)), passes);
    }
  }

  /// A move takes about as long as two passes.
  void end_step() {
    const millpond_spill_stats stats = pool_.spill_stats();
    const Bytes traffic = direct_ + stats.fetched_on_demand_bytes + 2 * stats.moved_bytes;
    std::cout << static_cast<double>(traffic - traffic_) / static_cast<double>(lacking_) << ' ';
    traffic_ = traffic;
  }

  const Tuning tuning_;
  const Bytes lacking_;
  const cu::Driver driver_{MILLPOND_SIM_PATH};
  Pool pool_;
  std::map<int, Range> arrays_;
  Bytes direct_ = 0;
  Bytes traffic_ = 0;
};

}  // namespace

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  if (count < 2) {
    for (const auto& [name, vary] : kVariants) std::cout << name << '\n';
    return 0;
  }
  // The replay's pace is not the job's, so only its uses tell the time.
  Tuning tuning{
      .burst = std::chrono::hours(1),
      .spill = {.calm_time = std::chrono::hours(1), .time_between_looks = std::chrono::hours(1)}};
  if (count > 2) kVariants.at(arguments[2])(tuning.spill);
  std::vector<std::string> lines;
  for (std::string line; std::getline(std::cin, line);) lines.push_back(line);
  const Bytes live = peak_live(lines);
  const Bytes limit = share_of(live, std::stod(arguments[1]));
  sim::reset({.capacity = 80 * kGiB, .pace = sim::Pace::kEarly});
  Replay replay(tuning, limit, live - limit);
  for (const std::string& line : lines) replay.play(line[0], std::istringstream(line.substr(1)));
  std::cout << '\n';
}
