"""Telling the pool while a library captures a graph, or uses a stream that is not registered."""

import functools
from collections.abc import Callable

from .. import _native


def note_stream(device: int, handle: int, library: int = 0) -> None:
    """A library may use this stream. Unless it is kept, context-wide events now cover it."""
    _native.expose_stream(handle, library)
    if not _native.is_kept(device, handle):
        _fence_whole_context(device)


@functools.cache
def _fence_whole_context(device: int) -> None:
    _native.begin_unkept_use(device)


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
