#include "intercept/gpus.hpp"

#include "base/error.hpp"

namespace millpond::intercept {
namespace {

using core::Process;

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
  driver();
  return core::Gpus::get().primary_context(gpu);
}

core::Pool& pool_of(int gpu) {
  core::Pool& pool = Process::get().pool(gpu);
  if (pool.has_lost_context()) {
    core::fail(MILLPOND_DEVICE_ERROR, "cuda:", gpu, " was reset under the pool's live blocks");
  }
  return pool;
}

core::Pool* existing_pool(int gpu) {
  core::Pool* pool = Process::get().existing(gpu);
  return pool != nullptr && !pool->has_lost_context() ? pool : nullptr;
}

void renew_pool(int gpu, core::Library except) {
  core::Gpus::get().announce_reset(gpu);
  core::Pool* pool = existing_pool(gpu);
  if (pool == nullptr) return;
  pool->lose_context();
  if (serves_only(*pool, except)) Process::get().replace_pool(gpu);
}

}  // namespace millpond::intercept
