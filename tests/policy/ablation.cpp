// Replays a plain trace from standard input once for each rule of the policy, with that rule off.
// Each line of output is the rule, peak held / peak live, the pages mapped and the simulated time.
#include <iostream>
#include <unordered_map>

#include "device/dry/dry_device.hpp"
#include "pool/pool.hpp"

namespace millpond::core {
namespace {

struct Row {
  std::string block;
  Bytes size;  ///< 0 for a free.
  std::string stream;
};

std::vector<Row> read_trace() {
  std::vector<Row> rows;
  std::string line;
  for (std::getline(std::cin, line); std::getline(std::cin, line);) {
    std::istringstream fields(line);
    std::array<std::string, 4> field;
    for (std::string& text : field) std::getline(fields, text, ',');
    rows.push_back({field[1], field[0] == "alloc" ? std::stoull(field[2]) : 0, field[3]});
  }
  return rows;
}

void replay(const std::vector<Row>& rows, const char* rule, const Tuning& tuning, Time lag) {
  Pool pool(make_dry_device(lag), {}, {}, tuning);
  std::unordered_map<std::string, StreamHandle> streams{{"0", StreamHandle::kLegacy}};
  std::unordered_map<std::string, Address> blocks;
  for (const auto& [block, size, name] : rows) {
    if (size == 0) {
      pool.free(std::exchange(blocks[block], 0));
      continue;
    }
    if (!streams.contains(name))
      pool.register_stream(streams[name] = pool.device().create_stream());
    blocks[block] = pool.allocate(size, streams[name], 0);
    pool.device().sleep(streams[name], 8000 + size / 1000);  // As `millpond replay` reckons.
  }
  const millpond_stats stats = pool.stats();
  std::cout << rule << ','
            << static_cast<double>(stats.peak_held_bytes) /
                   static_cast<double>(stats.peak_live_bytes)
            << ',' << stats.pages_mapped << ','
            << std::chrono::duration<double>(pool.device().now()).count() << '\n';
}

}  // namespace
}  // namespace millpond::core

/// The argument is how many microseconds the host may run ahead of a stream.
int main(int /*count*/, char** arguments) {  // NOLINT(bugprone-exception-escape)
  using millpond::core::kUnlimited;
  using millpond::core::Tuning;
  using std::chrono::hours;
  const std::vector<std::pair<const char*, Tuning>> variants{
      {"All rules", {}},
      {"No slack", {.slack_share = 0, .slack = 0}},
      {"Never stitch or shrink", {.saves = false}},
      {"No limit on their time", {.burst = hours(1)}},
      {"No discount behind a backlog", {.hidden_discount = 1}},
      {"New sizes count as others do", {.new_size_weight = 1}},
      {"No wide pages", {.wide_room_share = 2}},
      {"One area for all streams", {.areas = 1}},
      {"No bands of sizes", {.separates_sizes = false}},
      {"No look for a tighter hole", {.loose_fit = kUnlimited}},
      {"Blocks of up to a page stitched too", {.largest_unstitched = millpond::core::kMiB}},
      {"No bound on the holes searched", {.holes_searched = 1 << 30, .holes_stitched = 1 << 30}},
      {"No views kept", {.views_per_page = 0, .spare_view_pages = 0}},
  };
  const auto rows = millpond::core::read_trace();
  for (const auto& [rule, tuning] : variants) {
    millpond::core::replay(rows, rule, tuning, std::chrono::microseconds(std::stoi(arguments[1])));
  }
}
