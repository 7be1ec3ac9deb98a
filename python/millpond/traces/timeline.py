"""A trace of any length boiled down to what a page shows: a curve, and who held what."""

import dataclasses
from collections.abc import Iterable

from .events import Event
from .history import History
from .player import Player

_MOST_COLUMNS = 1024


@dataclasses.dataclass
class Column:
    """A stretch of the trace. Live bytes are by library, in the order of their first blocks."""

    highest: tuple[int, ...]
    highest_held: int
    last: tuple[int, ...]
    last_held: int

    def extend(self, later: "Column") -> None:
        self.highest = max(self.highest, later.highest, key=sum)
        self.highest_held = max(self.highest_held, later.highest_held)
        self.last, self.last_held = later.last, later.last_held


class Timeline:
    """Positions count from the first event's time, or count events if the trace has no times."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.columns: dict[int, Column] = {}
        self.column_width = 1
        self.live: dict[str, int] = {}
        self.peaks: dict[str, int] = {}
        self.peak_live = self.peak_held = self.peak_position = self.end = 0
        self.allocations = self.failures = 0
        self.outside: dict[str, int] = {}
        """What each library holds outside the pool."""
        self.outside_peaks: dict[str, int] = {}
        self.outside_at_peak: dict[str, int] = {}
        self.history = History()
        self.is_replayed = False
        """The trace does not say what was held, so that is what millpond would hold."""
        self._start: int | None = None
        self._blocks: dict[str, tuple[int, Event]] = {}
        self._allocations_at_peak = 0
        self._freed_since_peak: list[Event] = []

        player = Player()
        for event in events:
            if event.op == "role":
                self._give_role(event)
                continue
            if event.op == "outside":
                self._count_outside(event)
                continue
            self._advance(len(self.history), event.time)
            earlier_peak = self.peak_live
            self._count(event)
            if (held := event.held) is None:
                self.is_replayed = True
                player.play(event)
                held = player.held()
            self._sample(held)
            self.history.add(event, self.end, held, self.peak_live > earlier_peak)

    @property
    def has_times(self) -> bool:
        return self._start is not None

    def blocks_at_peak(self) -> list[Event]:
        older = (event for n, event in self._blocks.values() if n <= self._allocations_at_peak)
        return [*self._freed_since_peak, *older]

    def _give_role(self, event: Event) -> None:
        if event.block not in self._blocks:  # Another thread freed it meanwhile.
            return
        number, allocation = self._blocks[event.block]
        allocation = allocation._replace(role=event.role, module=event.module)
        self._blocks[event.block] = number, allocation
        self.history.amend(allocation)

    def _count_outside(self, event: Event) -> None:
        # A new dict, since the peak shares the last.
        self.outside = {**self.outside, event.library: event.size}
        earlier = self.outside_peaks.get(event.library, 0)
        self.outside_peaks[event.library] = max(earlier, event.size)

    def _advance(self, number: int, time: int | None) -> None:
        if time is not None and self._start is None:
            self._start = time - self.end
        if self._start is None:
            self.end = number
        elif time is not None:
            self.end = max(self.end, time - self._start)

    def _count(self, event: Event) -> None:
        if event.op == "alloc":
            self.allocations += 1
            self._blocks[event.block] = self.allocations, event
            own = self.live[event.library] = self.live.get(event.library, 0) + event.size
            self.peaks[event.library] = max(self.peaks.get(event.library, 0), own)
            if (total := sum(self.live.values())) > self.peak_live:
                self.peak_live, self.peak_position = total, self.end
                self._allocations_at_peak = self.allocations
                self.outside_at_peak = self.outside
                self._freed_since_peak.clear()
        elif event.op == "free":
            number, allocation = self._blocks.pop(event.block)
            self.live[allocation.library] -= allocation.size
            if number <= self._allocations_at_peak:
                self._freed_since_peak.append(allocation)
        elif event.op == "oom":
            self.failures += 1

    def _sample(self, held: int) -> None:
        self.peak_held = max(self.peak_held, held)
        while self.end >= _MOST_COLUMNS * self.column_width:
            self.column_width *= 2
            narrow, self.columns = self.columns, {}
            for index, column in narrow.items():
                self._add(index // 2, column)
        live = tuple(self.live.values())
        self._add(self.end // self.column_width, Column(live, held, live, held))

    def _add(self, index: int, column: Column) -> None:
        if self.columns.setdefault(index, column) is not column:
            self.columns[index].extend(column)
