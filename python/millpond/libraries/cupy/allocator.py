"""CuPy's default memory pool, made to draw on ours.

It stays the same object, so references to it that are older than `install()` keep their meaning.
"""

import functools
import gc
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

import cupy
from cupy.cuda import memory, memory_hook
from cupy_backends.cuda import stream as stream_backend

from ... import _native
from ...base.sizes import in_units
from ...errors import InstallError
from ...interop.late_start import LateStart
from ...interop.monkeypatch import Function, replace, to_undo, wraps
from ...interop.versions import require_version
from ...memory.controls import idle_bytes

_POOL = cupy.get_default_memory_pool()
_stock_malloc = vars(memory.MemoryPool)["malloc"]


def prepare() -> None:
    require_version("cupy", cupy.__version__, (13, 4))
    if cupy.cuda.get_allocator() != _POOL.malloc:
        raise InstallError(
            "CuPy has been given another allocator. Remove that call, or leave CuPy out with "
            "millpond.install(libraries=[...])"
        )
    _native_allocator()  # Making it checks the layout of CuPy's objects.


def _earlier_pools() -> dict[int, Any]:
    """CuPy's own pool of each GPU, where that holds memory from before `install()`."""
    # Asking the pool itself would start the driver. It makes this tuple at its first use.
    per_device = next((part for part in gc.get_referents(_POOL) if isinstance(part, tuple)), ())
    return {gpu: pool for gpu, pool in enumerate(per_device) if pool.total_bytes()}


def late_start() -> LateStart | None:
    if not (pools := _earlier_pools()):
        return None
    used = sum(pool.used_bytes() for pool in pools.values())
    return LateStart(f"CuPy's {in_units(used)} of arrays stay with its own pool.", list(pools))


def install() -> None:
    malloc, _, note_hooks = _native_allocator()
    shared_malloc = MethodType(malloc, _POOL)
    for pool in _earlier_pools().values():
        # A graph that was captured on another stream still writes to that stream's freed blocks.
        pool.free_all_blocks(cupy.cuda.Stream.null)
    _speak_for_the_shared_pool()
    _watch_hooks(note_hooks)
    replace(memory.MemoryPool, "malloc", _MallocOfPool(shared_malloc))
    cupy.cuda.set_allocator(shared_malloc)
    to_undo(lambda: cupy.cuda.set_allocator(_stock_malloc.__get__(_POOL)))


class _MallocOfPool:
    """`MemoryPool.malloc`: ours for the default pool, with no Python frame in a call."""

    def __init__(self, shared_malloc: Function) -> None:
        self._shared_malloc = shared_malloc

    def __get__(self, pool: object, kind: type | None = None) -> Any:
        return self._shared_malloc if pool is _POOL else _stock_malloc.__get__(pool, kind)


def _speak_for_the_shared_pool() -> None:
    """CuPy's own code still runs first: it checks the arguments, and keeps the limit."""

    def adds(name: str, count: Callable[[int], int]) -> None:
        @wraps(memory.MemoryPool, name)
        def _(original: Function) -> Function:
            def statistic(self: object) -> Any:
                ours = count(cupy.cuda.runtime.getDevice()) if self is _POOL else 0
                return original(self) + ours

            return statistic

    def then(name: str, action: Callable[[int], None]) -> None:
        @wraps(memory.MemoryPool, name)
        def _(original: Function) -> Function:
            def control(self: object, *args: Any, **kwargs: Any) -> None:
                original(self, *args, **kwargs)
                if self is _POOL:
                    action(cupy.cuda.runtime.getDevice())

            return control

    adds("used_bytes", _used_bytes)
    adds("free_bytes", _idle_bytes)
    adds("total_bytes", _total_bytes)
    adds("n_free_blocks", lambda gpu: min(1, _idle_bytes(gpu)))
    then("free_all_blocks", _trim)
    then("free_all_free", _trim)
    then("set_limit", _apply_limit)


def _used_bytes(gpu: int) -> int:
    return _native.library_bytes(gpu, "cupy")[0]


def _idle_bytes(gpu: int) -> int:
    """What CuPy has used since it last trimmed, as far as the pool still has that much idle."""
    used, peak = _native.library_bytes(gpu, "cupy")
    return min(peak - used, idle_bytes(gpu))


def _total_bytes(gpu: int) -> int:
    return _used_bytes(gpu) + _idle_bytes(gpu)


def _trim(gpu: int) -> None:
    if _idle_bytes(gpu) > 0:  # Else stock has nothing to free, and waits for nothing.
        _native.trim(gpu)
    _native.reset_library_peaks(gpu, "cupy")


def _apply_limit(gpu: int) -> None:
    """CuPy has read CUPY_GPU_MEMORY_LIMIT into `get_limit`. `gpu` is the current one."""
    _native.set_library_limit(gpu, "cupy", _POOL.get_limit() or _native.NO_LIMIT)


def _watch_hooks(note_hooks: Function) -> None:
    """Tell the allocator while any thread has a hook, so that it looks for none otherwise."""
    entered = {(threading.get_ident(), hook.name) for hook in _Glue.hooks()}
    note_hooks(entered)

    def noted(change: Callable[[tuple[int, str]], None]) -> Callable[[Function], Function]:
        def make(original: Function) -> Function:
            def scope(self: Any, *args: Any) -> Any:
                result = original(self, *args)
                change((threading.get_ident(), self.name))
                note_hooks(entered)
                return result

            return scope

        return make

    wraps(memory_hook.MemoryHook, "__enter__")(noted(entered.add))
    wraps(memory_hook.MemoryHook, "__exit__")(noted(entered.discard))


class PooledMemory(memory.CFunctionAllocatorMemory):  # type: ignore[misc]
    """A block of the shared pool, with the attributes that a block of CuPy's pool has."""

    __slots__ = ()
    identity = "Memory"

    def free(self: Any) -> None:
        address, self.ptr = self.ptr, 0
        if address:
            _, free, _ = _native_allocator()
            free(self, address, self.device_id)


class _Glue:
    """What the native allocator needs of CuPy."""

    current_device = cupy.cuda.runtime.getDevice
    doc = _stock_malloc.__doc__
    memory_type = PooledMemory
    pointer_type = memory.MemoryPointer
    idle_bytes = _idle_bytes
    _on_per_thread_streams: ClassVar[set[int]] = set()

    @staticmethod
    def hooks() -> list[Any]:
        is_any = memory_hook._has_memory_hooks()
        return list(memory_hook.get_memory_hooks().values()) if is_any else []

    @classmethod
    def enter_device(cls, gpu: int) -> None:
        """Runs when a thread allocates on another GPU than it last did."""
        _native.enter_device(gpu)  # CuPy counts on an allocation to give the thread a context.
        _apply_limit(gpu)
        is_per_thread = cupy.cuda.get_current_stream(gpu) is cupy.cuda.Stream.ptds
        if is_per_thread and gpu not in cls._on_per_thread_streams:
            cls._on_per_thread_streams.add(gpu)  # It may be the default, which nobody announces.
            _native.begin_unkept_use(gpu)

    @staticmethod
    def release_earlier_memory(gpu: int) -> bool:
        """As CuPy's own pool does before it fails. Says whether to try again."""
        if (pool := _earlier_pools().get(gpu)) is not None:
            pool.free_all_blocks()
        return pool is not None

    @staticmethod
    def out_of_memory_error(size: int, gpu: int, report: str) -> MemoryError:
        limit = _POOL.get_limit() or _native.stats(gpu)["limit"] or 0
        error: MemoryError = memory.OutOfMemoryError(size, _total_bytes(gpu), limit)
        error.args = (f"{error}\n{report}",)
        return error


@functools.cache
def _native_allocator() -> tuple[Function, Function, Function]:
    """Made only for a CuPy that is recent enough: `convert` imports this module for any."""
    functions = stream_backend.__pyx_capi__
    get_stream = functions.get("get_stream_ptr") or functions["get_current_stream_ptr"]
    return _native.cupy_allocator(_Glue, get_stream)
