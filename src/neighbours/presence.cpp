#include "neighbours/presence.hpp"

#include "base/identity.hpp"
#include "base/of_this_process.hpp"
#include "base/waiting.hpp"
#include "intercept/memory.hpp"
#include "intercept/state.hpp"
#include "neighbours/giving.hpp"
#include "pinned/pinned_pool.hpp"
#include "pool/process.hpp"

namespace millpond::core {
namespace {

// These bounds keep a description within one message.
constexpr std::size_t kLongestLibraryName = 64;
constexpr std::size_t kMostParts = 8;

std::string part_of(const char* group, const char* name) {
  return group + std::string(name).substr(0, kLongestLibraryName);
}

void keep_bound(std::optional<Socket>& socket, const std::string& name) {
  if (socket && socket->is_intact()) return;
  socket.reset();
  socket = Socket::try_to_listen(name);
}

}  // namespace

Presence::Waiting::Waiting(int device, Bytes awaited)
    : device_(device),
      awaited_(awaited),
      since_(std::chrono::steady_clock::now().time_since_epoch()) {
  const std::lock_guard guard(get().mutex_);
  get().waiting_.push_back(this);
}

Presence::Waiting::~Waiting() {
  const std::lock_guard guard(get().mutex_);
  get().waiting_.remove(this);
}

Presence& Presence::get() { return of_this_process<Presence>(); }

void Presence::add_pool(int device) {
  const std::lock_guard guard(mutex_);
  lender_names_.try_emplace(device);
}

void Presence::renew() {
  const bool lends = Process::get().settings().lends;
  const std::vector<int> pools = devices();
  if (pools.empty()) return;
  {
    const std::lock_guard guard(mutex_);
    if (token_.empty()) token_ = names::make_token();
    keep_bound(listener_, names::of_process(token_));
  }
  for (const int device : pools) {
    const auto gpu = lends && device >= 0 ? std::optional(gpu_of(device)) : std::nullopt;
    const std::lock_guard guard(mutex_);
    std::optional<Socket>& name = lender_names_[device];
    gpu ? keep_bound(name, names::of_lender(*gpu, token_)) : name.reset();
  }
}

std::optional<Socket> Presence::listener() {
  const std::lock_guard guard(mutex_);
  return listener_;
}

names::Token Presence::token() {
  const std::lock_guard guard(mutex_);
  return token_;
}

Uuid Presence::gpu_of(int device) {
  if (device < 0) return {};
  if (const std::lock_guard guard(mutex_); gpus_.contains(device)) return gpus_[device];
  const Uuid gpu = Process::get().driver().uuid_of(device);
  const std::lock_guard guard(mutex_);
  return gpus_[device] = gpu;
}

std::optional<int> Presence::device_of(const Uuid& gpu) {
  for (const int device : devices()) {
    if (device >= 0 && gpu_of(device) == gpu) return device;
  }
  return {};
}

std::vector<int> Presence::devices() {
  const std::lock_guard guard(mutex_);
  std::vector<int> all;
  all.reserve(lender_names_.size());
  for (const auto& [device, name] : lender_names_) all.push_back(device);
  return all;
}

Description Presence::describe() {
  Description description;
  for (const int device : devices()) description.pools.push_back(describe(device));
  // Pinned memory is no one device's. On one row, it is counted once in a sum.
  const auto is_gpu = [](const PoolRow& row) { return row.device >= 0; };
  const auto first_gpu = std::ranges::find_if(description.pools, is_gpu);
  const Bytes pinned = PinnedPool::get().held();
  if (first_gpu != description.pools.end() && pinned > 0)
    first_gpu->figures["pinned_bytes"] = pinned;
  return description;
}

PoolRow Presence::describe(int device) {
  Process& process = Process::get();
  Pool& pool = process.pool(device);
  const millpond_stats stats = pool.stats();
  PoolRow row{device, gpu_of(device)};
  row.figures = {{figure::kLive, stats.live_bytes},
                 {figure::kHeld, stats.held_bytes},
                 {"peak_live_bytes", stats.peak_live_bytes},
                 {"peak_held_bytes", stats.peak_held_bytes},
                 {"failures", process.failures(device)},
                 {"wait_nanoseconds", TimedWait::total(device).count()}};
  if (const std::optional<int> rank = identity::rank()) row.figures["rank"] = *rank;
  if (device >= 0 && process.settings().lends) row.figures[figure::kLendable] = lendable(pool);

  for (Library library = 0; const char* name = process.name_of(library); ++library) {
    const Bytes live = pool.with_ledger(
        [&](const Ledger& ledger) { return ledger.of(library).all.requested_bytes.current; });
    if (live > 0) row.figures[part_of("by_library/", name)] += live;
  }

  if (stats.paused_bytes > 0) row.figures["paused_bytes"] = stats.paused_bytes;
  if (stats.spilled_bytes > 0) row.figures["spilled_bytes"] = stats.spilled_bytes;
  const std::vector<millpond_tag_stats> tags = pool.tags();
  for (const millpond_tag_stats& tag : std::span(tags).first(std::min(tags.size(), kMostParts))) {
    row.figures[part_of("by_tag/", tag.tag)] += tag.live_bytes;
  }
  if (device >= 0 && intercept::is_in_force()) {
    Bytes& total = row.figures["outside_bytes"];
    const auto holders = intercept::outside().holders(device);
    for (std::size_t rank = 0; rank < holders.size(); ++rank) {
      const auto& [name, bytes] = holders[rank];
      total += bytes;
      if (rank < kMostParts) row.figures[part_of("by_file/", name)] += bytes;
    }
  }

  const std::lock_guard guard(mutex_);
  for (const Waiting* request : waiting_) {
    if (request->device_ != device) continue;
    Bytes& least = row.figures.try_emplace(figure::kAwaited, kUnlimited).first->second;
    least = std::min(least, request->awaited_.load());
    row.waiting_since = std::max(row.waiting_since, request->since_);
  }
  return row;
}

}  // namespace millpond::core
