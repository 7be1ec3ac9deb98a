"""Triton: the scratch memory of a launch."""

from contextvars import ContextVar

import triton

from .. import _native
from ..interop.adapter import Adapter
from ..interop.monkeypatch import replace
from ..interop.versions import require_version
from ..streams.current import current_gpu

_ALIGNMENT = 512


class _Scratch:
    """Triton drops it as soon as the launch returns, while the stream's handle is still valid."""

    _address = 0

    def __init__(self, size: int, alignment: int, stream: int | None) -> None:
        self._stream, self._alignment = stream or _native.LEGACY, max(alignment, _ALIGNMENT)
        padded = size + self._alignment - _ALIGNMENT
        self._address = _native.allocate(current_gpu(), padded, self._stream, "triton")

    def data_ptr(self) -> int:
        return self._address + -self._address % self._alignment

    def __del__(self) -> None:
        if self._address:
            _native.free_on(self._address, self._stream)


class _Triton(Adapter):
    name = "triton"

    def prepare(self) -> None:
        require_version("triton", triton.__version__, (3, 5))

    def install(self) -> None:
        allocation = triton.runtime._allocation
        # As the default, since a value that is set would not reach other threads.
        if isinstance(allocation._allocator.get(), allocation.NullAllocator):
            replace(allocation, "_allocator", ContextVar("_allocator", default=_Scratch))


ADAPTER = _Triton()
