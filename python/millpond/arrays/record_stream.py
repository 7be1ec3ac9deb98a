"""Telling the pool that another stream uses an array."""

from typing import Any

from .. import _native
from ..base.stream import CPUStream
from ..interop import registry
from ..streams import keepalive
from ..streams.current import as_stream
from .array import Array
from .exchange import asarray


def record_stream(array: Any, stream: object) -> None:
    """Keep the array's memory from being reused until `stream` has done what it has queued by the
    time the array is freed. This orders nothing: see `wait_stream`.
    """
    adapter = registry.for_type(type(array))
    address, device = adapter.locate(array) if adapter and adapter.has_streams else _locate(array)
    user = as_stream(stream, device)
    if device is None:
        raise ValueError("millpond orders no work on this array's device")
    if user == CPUStream:
        return
    if isinstance(array, Array) and device == user._device:
        array._record(device, user.handle)
    elif address and _native.record_stream(address, user._device, user.handle):
        return
    elif adapter is None or not adapter.record_itself(array, user):
        keepalive.hold(adapter.owner_of(array) if adapter else array, user)


def _locate(array: object) -> tuple[int, int | None]:
    view = array if isinstance(array, Array) else asarray(array)
    return view.ptr, view._pool_device
