"""Telling the pool while a library captures a graph, or uses a stream that is not registered."""

import functools
import threading
from collections.abc import Callable

from .. import _native


class Bracket:
    """Calls `begin` now, and `end` when it is dropped."""

    _end: Callable[[], None] | None = None

    def __init__(
        self, begin: Callable[[int], None], end: Callable[[int], None], device: int
    ) -> None:
        begin(device)
        self._end = functools.partial(end, device)

    def __del__(self) -> None:
        if self._end is not None:
            self._end()


def announced_capture(device: int) -> Bracket:
    """For a capture that the tap cannot see."""
    return Bracket(_native.begin_capture, _native.end_capture, device)


class CurrentStreams(threading.local):
    """Tells the pool while one library's current stream, on any thread, is not registered."""

    def __init__(self) -> None:
        self._unregistered: dict[int, Bracket] = {}

    def note(self, device: int, handle: int) -> None:
        if _native.is_kept(device, handle):
            self._unregistered.pop(device, None)
        elif device not in self._unregistered:
            self._unregistered[device] = Bracket(
                _native.begin_unkept_use, _native.end_unkept_use, device
            )
