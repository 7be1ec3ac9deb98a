#include "neighbours/listing.hpp"

#include <set>

#include "device/cuda/nvml.hpp"
#include "neighbours/questions.hpp"

namespace millpond::core {

std::vector<Listed> list_processes() {
  std::vector<Listed> rows;
  std::set<int> millponds;
  const std::vector<Uuid> whole_gpus = nvml::gpus();
  std::set<Uuid> gpus(whole_gpus.begin(), whole_gpus.end());
  for (const Neighbour& neighbour : survey_the_running(names::Directory::read().processes())) {
    millponds.insert(neighbour.id);
    if (!neighbour.description) continue;
    for (const PoolRow& pool : neighbour.description->pools) {
      rows.push_back({neighbour.id, true, pool.device, pool.gpu, pool.figures});
      if (pool.device >= 0) gpus.insert(pool.gpu);  // nvml::gpus lists no MIG instance.
    }
  }
  for (const Uuid& gpu : gpus) {
    for (const nvml::Use& use : nvml::processes_on(gpu)) {
      auto row = std::ranges::find_if(
          rows, [&](const Listed& listed) { return listed.id == use.id && listed.gpu == gpu; });
      if (row == rows.end()) row = rows.insert(row, {use.id, millponds.contains(use.id), {}, gpu});
      if (use.bytes) row->figures["total_bytes"] = *use.bytes;
    }
  }
  for (const int id : millponds) {
    if (std::ranges::count(rows, id, &Listed::id) == 0) rows.push_back({id, true});
  }
  return rows;
}

}  // namespace millpond::core
