#include "intercept/gpus.hpp"

#include "base/error.hpp"

namespace millpond::intercept {
namespace {

using core::Process;

struct Gpu {
  std::atomic<cu::Context> primary = nullptr;
  std::atomic<bool> has_lost_pool = false;
};

Gpu& gpu_at(int ordinal) {
  static constinit std::array<Gpu, 62> gpus;
  return gpus.at(ordinal);
}

bool serves_only(core::Pool& pool, core::Library library) {
  const millpond_stats stats = pool.stats();
  const core::Bytes its_own = pool.with_ledger(
      [&](const core::Ledger& ledger) { return ledger.of(library).all.requested_bytes.current; });
  return stats.live_bytes == its_own && stats.private_bytes == 0;
}

}  // namespace

const cu::Driver& driver() {
  static const cu::Driver& started = Process::get().driver();
  return started;
}

Context current_context() {
  Context context;
  driver().check(driver().cuCtxGetCurrent(&context.handle), "cuCtxGetCurrent");
  if (context.handle == nullptr) core::fail(MILLPOND_DEVICE_ERROR, "no context is current");
  driver().check(driver().cuCtxGetDevice(&context.gpu), "cuCtxGetDevice");
  return context;
}

cu::Context primary_context(int gpu) {
  cu::Context context = gpu_at(gpu).primary;
  if (context != nullptr) return context;
  unsigned flags = 0;
  int is_active = 0;
  driver().check(driver().cuDevicePrimaryCtxGetState(gpu, &flags, &is_active),
                 "cuDevicePrimaryCtxGetState");
  if (is_active == 0) return nullptr;
  driver().check(driver().cuDevicePrimaryCtxRetain(&context, gpu), "cuDevicePrimaryCtxRetain");
  return gpu_at(gpu).primary = context;
}

core::Pool& pool_of(int gpu) {
  if (gpu_at(gpu).has_lost_pool) {
    core::fail(MILLPOND_DEVICE_ERROR, "cuda:", gpu, " was reset under the pool's live blocks");
  }
  return Process::get().pool(gpu);
}

core::Pool* existing_pool(int gpu) {
  return gpu_at(gpu).has_lost_pool ? nullptr : Process::get().existing(gpu);
}

void renew_pool(int gpu, core::Library except) {
  core::Pool* pool = existing_pool(gpu);
  gpu_at(gpu).primary = nullptr;
  if (pool == nullptr) return;
  gpu_at(gpu).has_lost_pool = true;
  if (!serves_only(*pool, except)) return;
  Process::get().replace_pool(gpu);
  gpu_at(gpu).has_lost_pool = false;
}

}  // namespace millpond::intercept
