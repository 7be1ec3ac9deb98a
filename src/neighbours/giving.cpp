#include "neighbours/giving.hpp"

#include "base/interruption.hpp"
#include "pool/process.hpp"

namespace millpond::core {
namespace {

constexpr std::chrono::seconds kLongestCapture{1};

/// The lowest target that cannot leave less than `keep`, since a trim frees whole pages. Segments
/// have no fixed size, so with them nothing is lent.
Bytes lowest_target(const Pool& pool, Bytes keep) {
  if (keep == 0) return 0;
  return pool.stitches() ? round_up(keep, kSmallPage) + kLargePage - kSmallPage : kUnlimited;
}

/// Lets a running capture end, since a trim frees less during one. A trim is safe either way.
void wait_for_captures(Pool& pool) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestCapture;
  poll_until([&] {
    if (pool.gate().try_to_pass()) return true;
    if (std::chrono::steady_clock::now() < deadline) return false;
    fail(MILLPOND_DEVICE_ERROR, "it is capturing a graph, or its GPU has failed");
  });
}

Bytes give_back(Pool& pool, Bytes wanted, Bytes lowest) {
  wait_for_captures(pool);
  const Bytes held = pool.stats().held_bytes;
  pool.trim({.floor = std::max(excess(held, wanted), lowest), .keeps_floor = true});
  return excess(held, pool.stats().held_bytes);
}

}  // namespace

Bytes lendable(Pool& pool) {
  const Settings settings = Process::get().settings();
  const millpond_stats stats = pool.stats();
  if (!settings.lends || stats.held_bytes <= lowest_target(pool, settings.keep)) return 0;
  const Bytes resident = excess(stats.live_bytes, stats.paused_bytes + stats.spilled_bytes);
  const Bytes staying = std::max({resident, stats.private_bytes, settings.keep});
  return round_down(excess(stats.held_bytes, staying), kSmallPage);
}

Bytes lend(Pool& pool, Bytes wanted) {
  if (lendable(pool) == 0) return 0;
  return give_back(pool, wanted, lowest_target(pool, Process::get().settings().keep));
}

Bytes give_all_idle(Pool& pool) { return give_back(pool, kUnlimited, 0); }

}  // namespace millpond::core
