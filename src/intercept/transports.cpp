#include "intercept/transports.hpp"

#include <unistd.h>

#include "intercept/gpus.hpp"
#include "intercept/loaded_objects.hpp"

namespace millpond::intercept {
namespace {

/// UCX loads this part only once it is started, so a library that merely links it does not count.
constexpr std::string_view kUcxForCuda = "libuct_cuda";

struct Transport {
  const char* name;
  std::string_view part_of_path;
};

constexpr std::array<Transport, 5> kTransports{{{"UCX", kUcxForCuda},
                                                {"NIXL", "/libnixl"},
                                                {"libfabric", "/libfabric"},
                                                {"Mooncake", "/mooncake/"},
                                                {"Mooncake", "/libtransfer_engine"}}};

bool has_pinning_module() {
  constexpr std::array kModules{"/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem",
                                "/sys/module/efa_nv_peermem", "/sys/module/gdrdrv"};
  static const bool has_one =
      std::ranges::any_of(kModules, [](const char* path) { return access(path, F_OK) == 0; });
  return has_one;
}

}  // namespace

bool is_ucx(const Call& call) { return file_at(call.return_address).starts_with(kUcxForCuda); }

void note_interest(const Call& call, int gpu, core::Range allocation, bool asks_for_range) {
  if (is_ucx(call)) {
    pool_of(gpu).serve_segments_for("UCX");
  } else if (asks_for_range && file_at(call.return_address).starts_with("libnccl")) {
    pool_of(gpu).keep_in_place(allocation);  // NCCL asks that only of what it registers.
  }
}

const char* transport_that_needs_one_piece() {
  if (!has_pinning_module()) return nullptr;
  static std::atomic<std::uint64_t> searched_after = 0;
  static std::atomic<const char*> found = nullptr;
  const std::uint64_t loads = count_of_loads();
  if (loads == searched_after) return found;
  for (const auto& [name, part_of_path] : kTransports) {
    if (found == nullptr && is_loaded(part_of_path)) found = name;
  }
  searched_after = loads;
  return found;
}

}  // namespace millpond::intercept
