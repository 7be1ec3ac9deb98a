"""CuPy's arrays and streams."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy

from ... import _native
from ...base.stream import Stream
from ...interop.adapter import Adapter
from . import allocator, patches, pinned

_from_dlpack = cupy.from_dlpack
_get_current_stream = cupy.cuda.get_current_stream


class _CuPy(Adapter):
    name = "cupy"
    array_types = (cupy.ndarray,)
    takes_host_memory = False
    has_streams = not cupy.cuda.runtime.is_hip

    def prepare(self) -> None:
        if self.has_streams:
            allocator.prepare()
            self.late_start = allocator.late_start()

    def install(self) -> None:
        if self.has_streams:
            allocator.install()
            patches.watch_streams(self)
            patches.announce_captures()
            patches.follow_peer_access()
            patches.order_exchanges(self)
            if _native.pools_pinned():
                pinned.install()

    def export(self, array: Any) -> object | None:
        return patches.unordered_capsule(array, True) if self.has_streams else None

    def from_capsule(self, capsule: object) -> Any:
        return _from_dlpack(capsule)

    def from_array(self, array: Any) -> Any:
        device = array._pool_device
        if device is None:
            return _from_dlpack(array)
        return _from_dlpack(array._capsule(True, False, self.current_handle(device)))

    def locate(self, array: Any) -> tuple[int, int | None]:
        return array.data.mem.ptr, array.data.device_id

    def owner_of(self, array: Any) -> object:
        return array.data.mem

    def current_gpu(self) -> int | None:
        return cupy.cuda.runtime.getDevice() if _native.has_started_driver() else None

    def current_handle(self, device: int) -> int:
        try:
            handle: int = _get_current_stream(device).ptr
        except (RuntimeError, IndexError):  # No such GPU, which the pool will say in its turn.
            return _native.LEGACY
        return handle

    def current_stream(self, device: int) -> object:
        return _get_current_stream(device)

    def describe_stream(self, stream: Any) -> tuple[int | None, int] | None:
        if not isinstance(stream, cupy.cuda.stream._BaseStream):
            return None
        return stream.device_id if stream.device_id >= 0 else None, stream.ptr

    @contextlib.contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        own: Any = stream._owner
        if self.describe_stream(own) is None:
            if hasattr(cupy.cuda.Stream, "from_external"):
                own = cupy.cuda.Stream.from_external(stream)
            else:  # CuPy 13.
                own = cupy.cuda.ExternalStream(stream.handle, stream._device)
        # Leaving a Device sets the last one again, which would replace a green context.
        is_current = cupy.cuda.runtime.getDevice() == stream._device
        with contextlib.nullcontext() if is_current else cupy.cuda.Device(stream._device), own:
            yield


ADAPTER = _CuPy()
