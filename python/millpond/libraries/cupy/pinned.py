"""CuPy's pinned memory, from the pinned pool. CuPy itself keeps a buffer while a copy uses it."""

from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import pinned_memory

from ... import _native
from ...errors import OutOfMemoryError
from ...interop.monkeypatch import Function, to_undo, wraps

_STOCK = cupy.get_default_pinned_memory_pool()
_CUDA_ERROR_MEMORY_ALLOCATION = 2


class PooledPinnedMemory(pinned_memory.PinnedMemory):  # type: ignore[misc]
    def __init__(self, address: int, size: int) -> None:
        self.ptr = address
        self.size = size

    def free(self, release: Callable[[int], None] = _native.free_pinned) -> None:
        address, self.ptr = self.ptr, 0
        release(address)  # A default, since the module's names are gone at exit.

    __del__ = free


class PinnedMemoryError(cupy.cuda.runtime.CUDARuntimeError, OutOfMemoryError):  # type: ignore[misc]
    """The error of cudaHostAlloc, at which CuPy goes on to copy without a pinned buffer."""

    def __init__(self, reason: str) -> None:
        super().__init__(_CUDA_ERROR_MEMORY_ALLOCATION)
        self.args = (f"{self}. millpond: {reason}",)
        self._reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._reason,)


def _malloc(size: int) -> Any:
    try:
        address = _native.allocate_pinned(cupy.cuda.runtime.getDevice(), size)
    except OutOfMemoryError as error:
        raise PinnedMemoryError(str(error)) from None
    if address is None:  # The pool cannot serve this machine, and asking again would cost time.
        _use_stock()
    if not address:
        return _STOCK.malloc(size)
    return pinned_memory.PinnedMemoryPointer(PooledPinnedMemory(address, size), 0)


def _use_stock() -> None:
    cupy.cuda.set_pinned_memory_allocator(_STOCK.malloc)


def install() -> None:
    @wraps(pinned_memory.PinnedMemoryPool, "free_all_blocks")
    def _(original: Function) -> Function:
        def free_all_blocks(self: object) -> None:
            original(self)
            if self is _STOCK:
                _native.trim(_native.PINNED)

        return free_all_blocks

    cupy.cuda.set_pinned_memory_allocator(_malloc)
    to_undo(_use_stock)
