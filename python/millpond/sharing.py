"""Sharing arrays with other processes."""

import operator
import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import _native
from .arrays.array import Array
from .arrays.exchange import asarray
from .errors import DeviceError
from .streams.current import current_on, stream_on

# The ids of handles that no other process can have. Dropping one of those cancels it.
_unsent: set[int] = set()
os.register_at_fork(before=_unsent.clear)


class Handle:
    """Lets a process of the same user open a shared array. Send it by pickle, or as `bytes`."""

    def __init__(self, data: bytes) -> None:
        self._data = bytes(memoryview(data))

    def open(self, stream: object = None) -> Array:
        """The sender's memory. `stream`, by default the current one, waits for its writes."""
        try:
            device = _native.handle_device(self._data)
        except DeviceError:
            # The open fails too, but tells the sender, which then stops holding the array.
            return Array(_native.open_handle(self._data, _native.LEGACY))
        user = stream_on(device, stream)
        return Array(_native.open_handle(self._data, user.handle), user)

    def cancel(self) -> None:
        """Give up the opens that are left, in any process. Arrays already open stay valid."""
        _native.cancel_handle(self._data)

    def __bytes__(self) -> bytes:
        _unsent.discard(id(self))
        return self._data

    def __reduce__(self) -> tuple[type["Handle"], tuple[bytes]]:
        return Handle, (bytes(self),)

    def __del__(self, unsent: set[int] = _unsent, cancel: Any = _native.cancel_handle) -> None:
        if id(self) in unsent:
            unsent.discard(id(self))
            cancel(self._data)


def share(array: Any, *, opens: int = 1, copy: bool | None = None) -> Handle:
    """Make a handle that can be opened `opens` times, after the work queued on the array so far.

    Memory that is not the pool's is copied into it first, unless `copy` is False.
    """
    if not 0 < operator.index(opens) < 2**32:
        raise ValueError(f"a handle allows from 1 to 2**32 - 1 opens, not {opens}")
    view = array if isinstance(array, Array) else asarray(array)
    device = view._pool_device
    if device is None:
        raise BufferError(f"{view!r} is on a device that millpond cannot share")
    stream = current_on(device).handle
    shared: _native.RawArray = view
    if copy or (copy is None and not _native.can_be_shared(view)):
        shared = view._copy(device, stream)
    elif view is array:
        view._record(device, stream)
    handle = Handle(_native.share(shared, opens))
    _unsent.add(id(handle))
    return handle


def cancel_shares() -> None:
    """Cancel every handle that this process has made, such as those sent to a worker that died."""
    _native.cancel_shares()


def _open(data: bytes) -> Array:
    return Handle(data).open()


ForkingPickler.register(Array, lambda array: (_open, (bytes(share(array)),)))
