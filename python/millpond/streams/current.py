"""Which GPU and stream are current, and which ones an argument names, across libraries."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _native
from .._native import HOST, LEGACY, NO_STREAM
from ..base import devices
from ..base.stream import Stream
from ..interop import registry


class _InUse(threading.local):
    def __init__(self) -> None:
        self.streams: list[Stream] = []


_in_use = _InUse()


def current_gpu() -> int:
    """The GPU that a library or `use_stream` has made current, else the first. Starts no driver."""
    chosen = (adapter.current_gpu() for adapter in registry.with_streams())
    ours = (stream._device for stream in reversed(_in_use.streams) if stream._device != HOST)
    return next(filter(None, chosen), None) or next(ours, 0)


def device_index(device: object) -> int:
    """None means the current GPU where there is one, else the host."""
    if device is None:
        return current_gpu() if devices.has_gpu() else HOST
    index = devices.parse(device)
    return current_gpu() if index is None else index


def device_in_use() -> int:
    """That of the innermost `use_stream`, else the default one."""
    return _in_use.streams[-1]._device if _in_use.streams else device_index(None)


def as_stream(stream: Any, likely_device: int | None = None) -> Stream:
    """A stream that does not name its GPU is taken to be on `likely_device`, or the current one."""
    if isinstance(stream, Stream):
        return stream
    device, number = _describe(stream)
    if device is None and isinstance(stream, int):
        device = _device_of_registered(number, _native.devices_in_use())
    elif device is None:
        device = _device_of_registered(
            number, (gpu for gpu in _native.devices_in_use() if gpu != HOST)
        )
    if device == HOST:
        return Stream(HOST, number)
    device = likely_device if device is None else device
    if device is None or device == HOST:
        device = current_gpu()
    handle = _native.stream_of_number(devices.DL_CUDA, device, number)
    if handle == NO_STREAM:
        raise ValueError("-1 asks for no ordering, and is not a stream")
    return Stream(device, handle, None if isinstance(stream, int) else stream)


def _device_of_registered(handle: int, candidates: Iterable[int]) -> int | None:
    if not LEGACY < handle < 2**63:
        return None
    return next((device for device in candidates if _native.is_kept(device, handle)), None)


def _describe(stream: Any) -> tuple[int | None, int]:
    for adapter in registry.with_streams():
        if described := adapter.describe_stream(stream):
            return described
    if isinstance(stream, int) and not isinstance(stream, bool):
        return None, stream
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is None:
        raise TypeError(
            f"{stream!r} is not a stream: pass one of millpond, PyTorch or CuPy, an object with "
            "__cuda_stream__, or a handle"
        )
    answer = protocol()
    if not isinstance(answer, tuple) or len(answer) != 2 or answer[0] != 0:
        raise TypeError(f"__cuda_stream__() must return (0, handle), not {answer!r}")
    return None, int(answer[1])


def current_on(device: int) -> Stream:
    ours = next((s for s in reversed(_in_use.streams) if s._device == device), None)
    expected = ours or Stream(device, LEGACY)
    if device != HOST:
        for adapter in registry.with_streams():
            if (adapter.current_handle(device) or LEGACY) != expected.handle:
                return as_stream(adapter.current_stream(device), device)
    return expected


def stream_on(device: int, stream: object) -> Stream:
    """The `stream` argument of a call about memory on `device`. None is the current one."""
    if stream is None:
        return current_on(device)
    chosen = as_stream(stream, device)
    if chosen._device != device:
        raise ValueError(f"{chosen!r} is not a stream of {devices.name_of(device)}")
    return chosen


def current_stream(device: object = None) -> Stream:
    """The stream of `use_stream`, unless PyTorch or else CuPy has made another one current."""
    return current_on(device_index(device))


@contextlib.contextmanager
def use_stream(stream: object) -> Iterator[Stream]:
    """Make `stream` and its GPU current on this thread, in PyTorch and CuPy if imported."""
    chosen = as_stream(stream)
    with contextlib.ExitStack() as scopes:
        if chosen._device != HOST:
            for adapter in registry.with_streams():
                scopes.enter_context(adapter.using(chosen))
        _in_use.streams.append(chosen)
        scopes.callback(_in_use.streams.pop)
        yield chosen
