"""Making streams and ordering work between them, whichever library they come from."""

from .. import _native
from .._native import HOST, LEGACY
from ..base.stream import OwnedHandle, Stream
from . import keepalive
from .current import as_stream, current_on, device_in_use, device_index


def new_stream(device: object = None) -> Stream:
    """Make a stream that does not synchronise with the default one. On "cpu" it is a thread."""
    index = device_index(device)
    owner = OwnedHandle(index)
    return Stream(index, owner.handle, owner)


def default_stream(device: object = None) -> Stream:
    """The legacy stream of a GPU, or `CPUStream`."""
    return Stream(device_index(device), LEGACY)


def is_cuda(stream: object) -> bool:
    return as_stream(stream)._device != HOST


def get_device(stream: object) -> str:
    return as_stream(stream).device


def wait_stream(waiter: object, target: object) -> None:
    """Order the waiter's later work after the target's work so far. Only `CPUStream` blocks."""
    follower = as_stream(waiter, target._device if isinstance(target, Stream) else None)
    leader = as_stream(target, follower._device)
    _native.wait(follower._device, follower.handle, leader._device, leader.handle)
    keepalive.collect()


def sleep(seconds: float, stream: object = None) -> None:
    """Keep a stream busy, as a slow kernel would: by default, the one in use or the current one."""
    chosen = current_on(device_in_use()) if stream is None else as_stream(stream)
    _native.sleep(chosen._device, chosen.handle, seconds)
