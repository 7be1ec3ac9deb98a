#include "intercept/serving.hpp"

#include <map>
#include <set>

#include "base/error.hpp"
#include "base/exclusive.hpp"
#include "device/cuda/scopes.hpp"
#include "intercept/adopted.hpp"
#include "intercept/state.hpp"
#include "intercept/streams.hpp"
#include "pinned/pinned_pool.hpp"

namespace millpond::intercept {
namespace {

using core::Bytes;
using core::Pool;
using core::StreamHandle;

core::Library native_library() {
  static const core::Library library = core::Process::get().library_named("native");
  return library;
}

struct ServedBlock {
  Pool* pool;
  Context context;
  Bytes size;
  bool is_stream_ordered;
  std::uint64_t number;
};

std::atomic<std::uint64_t> blocks_served = 0;
std::atomic<void (*)(core::Range)> listener_for_frees = nullptr;

/// The blocks that libraries take for the driver's.
using Served = core::Exclusive<std::map<cu::Pointer, ServedBlock>>;

/// Memory from cuMemAlloc may be used at once from anywhere, such as a peer's stream, which no wait
/// of the pool's reaches. So the pool must give only memory on which all work is over.
void demand_idle_memory(Pool& pool) {
  const core::Exclusive<std::set<const Pool*>> told;
  if (told->insert(&pool).second) pool.count_unregistered_user(true);
}

/// Whether the stream is one of `context`, which is primary, so that the pool may name it.
bool belongs_to(const Context& context, cu::Stream stream, Pool& pool) {
  return handle_of(stream) <= StreamHandle::kPerThread ? current_context().handle == context.handle
                                                       : pool.name_stream(handle_of(stream));
}

bool is_default_pool(int gpu, cu::MemoryPool pool) {
  cu::MemoryPool by_default = nullptr;
  return driver().cuDeviceGetDefaultMemPool(&by_default, gpu) == cu::kSuccess && pool == by_default;
}

/// A program that sets another pool wants something of it, such as exporting its memory.
bool uses_default_pool(int gpu) {
  cu::MemoryPool current = nullptr;
  return driver().cuDeviceGetMemPool(&current, gpu) == cu::kSuccess &&
         is_default_pool(gpu, current);
}

/// 0 if the request is the driver's. What a capture allows, and what its graph owns, always is.
cu::Pointer take_on_stream(const Context& context, Bytes size, cu::Stream stream,
                           core::Library library) {
  Pool& pool = pool_of(context.gpu);
  const bool is_ours = !is_capturing(stream) && belongs_to(context, stream, pool);
  return is_ours ? pool.allocate(size, handle_of(stream), library) : 0;
}

cu::Pointer take_for_any_stream(const Context& context, Bytes size) {
  Pool& pool = pool_of(context.gpu);
  if (!pool.gate().is_open()) return 0;
  demand_idle_memory(pool);
  return pool.allocate_for_any_stream(size, native_library());
}

/// `take` gives a block for the request's context, or 0.
template <class Take>
std::optional<cu::Result> serve_with(cu::Pointer* pointer, Bytes size,
                                     std::optional<cu::Stream> stream, const Take& take) {
  if (pointer == nullptr || size == 0) return {};
  try {
    const Context context = stream ? context_of(*stream) : current_context();
    const cu::Pointer block = is_primary(context) ? take(context) : 0;
    if (block == 0) return {};
    Pool& pool = pool_of(context.gpu);
    (*Served())[block] = {&pool, context, size, stream.has_value(), ++blocks_served};
    *pointer = block;
    return cu::kSuccess;
  } catch (const core::Error& error) {
    if (error.status() == MILLPOND_OUT_OF_MEMORY) return cu::kOutOfMemory;
    return {};
  } catch (const std::exception&) {
    return {};
  }
}

/// As cuMemFree waits, but that would ruin a capture. The pool reuses the block only after all work
/// in any case.
cu::Result synchronize_unless_capturing(cu::Context context) {
  const core::CapturePass no_capture = core::Gpus::get().gate().try_to_pass();
  if (!no_capture) return cu::kSuccess;
  const core::InContext scope(driver(), context);
  return driver().cuCtxSynchronize();
}

cu::Result free_block(cu::Pointer pointer, const ServedBlock& block,
                      std::optional<cu::Stream> stream) {
  Pool& pool = *block.pool;
  if (&pool != existing_pool(block.context.gpu)) return cu::kSuccess;  // A reset ended its pool.
  if (stream && belongs_to(block.context, *stream, pool)) {
    pool.free(pointer, handle_of(*stream));
    return cu::kSuccess;
  }
  cu::Result result = cu::kSuccess;
  if (stream) {
    const core::Relaxed scope(driver(), context_of(*stream).handle);
    result = driver().cuStreamSynchronize(*stream);
  } else if (!block.is_stream_ordered) {
    result = synchronize_unless_capturing(block.context.handle);
  }
  pool.free(pointer);
  return result;
}

/// The pool may be made now, since the access also covers its future pages.
void open_to_peer(int gpu, int peer) {
  core::Process::get().pool(gpu);
  if (Pool* pool = existing_pool(gpu)) pool->device().allow_access_from(peer);
}

}  // namespace

std::optional<cu::Result> serve(cu::Pointer* pointer, Bytes size,
                                std::optional<cu::Stream> stream) {
  if (!serves_from_pool()) return {};
  return serve_with(pointer, size, stream, [&](const Context& context) -> cu::Pointer {
    if (!stream) return take_for_any_stream(context, size);
    if (!uses_default_pool(context.gpu)) return 0;
    return take_on_stream(context, size, *stream, native_library());
  });
}

std::optional<cu::Result> serve_adopted(const Call& call, cu::Pointer* pointer, Bytes size,
                                        cu::MemoryPool pool, cu::Stream stream) {
  const std::optional<core::Library> library = adopted_caller(call);
  if (!library) return {};
  return serve_with(pointer, size, stream, [&](const Context& context) -> cu::Pointer {
    return is_default_pool(context.gpu, pool) ? take_on_stream(context, size, stream, *library) : 0;
  });
}

std::optional<cu::Result> take_back(cu::Pointer pointer, std::optional<cu::Stream> stream) {
  if (blocks_served == 0) return {};
  auto entry = Served()->extract(pointer);
  if (!entry) return {};
  const ServedBlock& block = entry.mapped();
  if (const auto listener = listener_for_frees.load()) listener({pointer, block.size});
  cu::Result result = cu::kInvalidValue;
  // A capture may free only what a graph has allocated.
  const bool is_freed = !(stream && is_capturing(*stream)) &&
                        attempt([&] { result = free_block(pointer, block, stream); });
  if (!is_freed) Served()->insert(std::move(entry));
  return result;
}

void set_listener_for_served_frees(void (*listener)(core::Range)) { listener_for_frees = listener; }

std::optional<PooledAllocation> served_at(cu::Pointer pointer) {
  const Served served;
  const auto above = served->upper_bound(pointer);
  if (above == served->begin()) return {};
  const auto& [begin, block] = *std::prev(above);
  if (pointer - begin >= block.size) return {};
  return PooledAllocation{block.context.gpu, {begin, block.size}, block.number};
}

cu::Result enable_peer_access(const Call& call, cu::Context owner) {
  const cu::Result result = call.forward();
  if (result != cu::kSuccess || !is_in_force()) return result;
  const bool is_open = attempt([&] {
    const int peer = current_context().gpu;
    const core::InContext scope(driver(), owner);
    const Context owners = current_context();
    if (is_primary(owners)) open_to_peer(owners.gpu, peer);
  });
  return is_open ? result : cu::kPeerAccessUnsupported;
}

cu::Result set_pool_access(const Call& call, cu::MemoryPool pool, const cu::Access* access,
                           std::size_t count) {
  const cu::Result result = call.forward();
  if (result != cu::kSuccess || !is_in_force()) return result;
  const bool is_open = attempt([&] {
    for (int gpu = 0; gpu < driver().device_count(); ++gpu) {
      if (!is_default_pool(gpu, pool)) continue;
      for (const auto& [location, flags] : std::span(access, count)) {
        if (location.type != cu::kDeviceLocation || flags == 0) continue;
        open_to_peer(gpu, location.id);
      }
    }
  });
  return is_open ? result : cu::kInvalidDevice;
}

void prepare_for_reset(int gpu) {
  Pool* pool = existing_pool(gpu);
  std::vector<cu::Pointer> ending;
  std::erase_if(*Served(), [&](const auto& entry) {
    // Stream-ordered blocks belong to no context, and stay.
    const bool ends = entry.second.pool == pool && !entry.second.is_stream_ordered;
    if (ends) ending.push_back(entry.first);
    return ends;
  });
  for (const cu::Pointer pointer : ending) {
    // An adapter may have freed the block past the tap, and another library have its address now.
    const std::optional<millpond_block> block = pool->find(pointer);
    if (block && block->library == native_library()) pool->free(pointer);
  }
  if (pool != nullptr) attempt([&] { pool->trim(); });
  if (core::Pool* known = core::Process::get().existing(gpu))
    core::PinnedPool::get().forget(known->device());
  core::Gpus::get().forget_primary_context(gpu);
  if (pool == nullptr) return;
  pool->lose_context();
  // A new pool would take away other libraries' blocks, so with any the GPU is left alone for good.
  const millpond_stats stats = pool->stats();
  const core::Library native = native_library();
  const core::Bytes natives = pool->with_ledger(
      [&](const core::Ledger& ledger) { return ledger.of(native).all.requested_bytes.current; });
  if (stats.live_bytes == natives && stats.private_bytes == 0)
    core::Process::get().replace_pool(gpu);
}

}  // namespace millpond::intercept
