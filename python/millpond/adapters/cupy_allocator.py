"""Replacing CuPy's allocator through its C hook."""

import gc
from collections.abc import Callable
from typing import Any

import cupy
from cupy_backends.cuda import stream as stream_backend

from .. import _native
from ..errors import InstallError
from .patching import require_version


class _SharedPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """What `cupy.get_default_memory_pool()` gives, so that code which asks it keeps its meaning."""

    def __init__(self, allocator: Any) -> None:
        super().__init__()
        self.malloc = allocator.malloc

    def used_bytes(self) -> int:
        return int(_stats()["by_library"]["cupy"])

    def free_bytes(self) -> int:
        stats = _stats()
        return int(stats["held_bytes"] - stats["live_bytes"])

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def free_all_blocks(self, stream: object = None) -> None:
        _native.trim(cupy.cuda.runtime.getDevice())


def _stats() -> dict[str, Any]:
    return _native.stats(cupy.cuda.runtime.getDevice())


def prepare() -> Callable[[], None]:
    """Return the function that installs the allocator."""
    require_version("cupy", cupy.__version__, (14, 0))
    stock = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != stock.malloc:
        raise InstallError(
            "CuPy has been given another allocator. Remove that call, or leave CuPy out with "
            "millpond.install(libraries=[...])"
        )
    # Asking the pool itself would start the driver. It makes this tuple at its first use.
    per_device = next((part for part in gc.get_referents(stock) if isinstance(part, tuple)), ())
    if any(pool.total_bytes() for pool in per_device):
        raise InstallError(
            "CuPy has started using the GPU with its own pool. Call millpond.install() before "
            "the first array is made, or start the program with `millpond run`"
        )
    get_stream_ptr = stream_backend.__pyx_capi__["get_stream_ptr"]
    hooks = _native.cupy_hooks(get_stream_ptr, _enter_device, _out_of_memory_error)
    shared = _SharedPool(cupy.cuda.CFunctionAllocator(*hooks, None))

    def install() -> None:
        cupy.cuda.set_allocator(shared.malloc)
        cupy._default_memory_pool = shared

    return install


_on_per_thread_streams: set[int] = set()


def _enter_device(device: int) -> None:
    """Runs at a thread's first allocation on a GPU."""
    # CuPy counts on that allocation to make the context current, as cudaMalloc does.
    cupy.cuda.runtime.setDevice(device)
    if cupy.cuda.get_current_stream(device) is cupy.cuda.Stream.ptds and (
        device not in _on_per_thread_streams
    ):
        _on_per_thread_streams.add(device)  # It may be the default, which nobody announces.
        _native.begin_unkept_use(device)


def _out_of_memory_error(size: int, device: int, report: str) -> MemoryError:
    stats = _native.stats(device)
    error: MemoryError = cupy.cuda.memory.OutOfMemoryError(
        size, stats["held_bytes"], stats["limit"] or 0
    )
    error.args = (f"{error}\n{report}",)
    return error
