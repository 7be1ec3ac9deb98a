"""Plays events through the real pool, with no memory behind it."""

from .. import _native
from .._native import DRY
from ..base.sizes import in_units
from ..errors import OutOfMemoryError
from .events import Event, TraceError, shown

_MOST_STREAMS = 4096
# The pool spends a share of a job's time on saving memory. Each block counts as one kernel.
_SECONDS_PER_BLOCK = 8e-6
_BYTES_PER_SECOND = 1e12
_CLOCK_STEP = 1e-3


class Player:
    """Takes over the process's one dry pool."""

    def __init__(self, limit: int = _native.NO_LIMIT) -> None:
        _native.reset_dry()
        _native.set_limit(DRY, limit)
        self._streams = {"0": _native.LEGACY}
        self._blocks: dict[str, int] = {}
        self._pools: dict[int, int] = {}
        self._seconds_owed = 0.0
        self.largest_refusal: int | None = None
        """Of the requests that failed when the trace was made. Those are not played."""

    def play(self, event: Event) -> None:
        if event.op == "free":
            _native.free(self._blocks.pop(event.block))
        elif event.op == "alloc":
            self._blocks[event.block] = self._allocate(event)
            self._seconds_owed += _SECONDS_PER_BLOCK + event.size / _BYTES_PER_SECOND
            if self._seconds_owed >= _CLOCK_STEP:
                _native.sleep(DRY, _native.LEGACY, self._seconds_owed)
                self._seconds_owed = 0.0
        elif event.op == "oom":
            self.largest_refusal = max(self.largest_refusal or 0, event.size)
        elif event.op == "trim":
            _native.trim_to(DRY, event.size)
        elif event.op == "close" and event.pool in self._pools:
            _native.close_private(DRY, self._pools.pop(event.pool))

    def held(self) -> int:
        return _native.held(DRY)

    def result(self) -> dict[str, int]:
        stats = _native.stats(DRY)
        return {key: stats[key] for key in ("peak_live_bytes", "peak_held_bytes", "pages_mapped")}

    def _allocate(self, event: Event) -> int:
        if event.stream not in self._streams:
            if len(self._streams) == _MOST_STREAMS:
                raise TraceError(event.place, f"a trace may have {_MOST_STREAMS} streams")
            self._streams[event.stream] = _native.create_stream(DRY)
        request = event.size, self._streams[event.stream], event.library or "millpond"
        try:
            if not event.pool:
                return _native.allocate(DRY, *request)
            if event.pool not in self._pools:
                self._pools[event.pool] = _native.open_private(DRY)
            return _native.allocate_privately(DRY, self._pools[event.pool], *request)
        except OutOfMemoryError:
            stats = _native.stats(DRY)
            room = in_units(
                _native.device_info(DRY)[1] if stats["limit"] is None else stats["limit"]
            )
            live = in_units(stats["live_bytes"])
            fault = f"{in_units(event.size)} does not fit in {room}, beside {live} live"
            raise TraceError(event.place, f"out of memory: {fault}") from None
        except (ValueError, TypeError) as error:
            fault = str(error).partition("\n")[0]
            raise TraceError(event.place, f"library {shown(event.library)}: {fault}") from None
