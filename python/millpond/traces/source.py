"""Opening a trace of any kind, and choosing one device's events."""

import collections
import contextlib
import gzip
import io
import itertools
import lzma
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from ..base.devices import name_of
from . import formats, progress, snapshots
from .events import Event, TraceError, shown
from .table import ARCHIVE_FAULTS

_ARCHIVES: dict[str, Any] = {".xz": lzma.open, ".gz": gzip.open}


class Trace:
    """The attributes are known once the first event has been read."""

    def __init__(self, path: Path, device: int | None = None) -> None:
        self.path = path
        self.device = device
        """By default the GPU with the highest peak, or else the host. None if it names none."""
        self.has_clock = True
        self._unit = "line"

    @contextlib.contextmanager
    def events(self) -> Iterator[Iterator[Event]]:
        """Each free matches an allocation. A TraceError from the body gets the file's name too."""
        try:
            with contextlib.closing(self._of_one_device()) as events:
                yield events
        except TraceError as error:
            raise error.in_file(self.path, self._unit) from None

    def _of_one_device(self) -> Generator[Event, None, None]:
        events: Iterator[Event] = self._read()
        if (first := next(events, None)) is None:
            return
        events = itertools.chain([first], events)
        if first.device is None:
            self.device = None
        elif self.device is None:
            self.device = _fullest_device(events)
            events = self._read()
        live: set[str] = set()
        is_found = False
        for event in events:
            if event.device != self.device:
                continue
            is_found = True
            if event.op in ("alloc", "free"):
                if (event.block in live) == (event.op == "alloc"):
                    name = event.block if event.block.isalnum() else shown(event.block)
                    fault = (
                        "allocated while it is" if event.op == "alloc" else "freed while it is not"
                    )
                    raise TraceError(event.place, f"block {name} is {fault} live")
                live ^= {event.block}
            yield event
        if not is_found and self.device is not None:
            raise ValueError(f"{self.path} has nothing on {name_of(self.device)}")

    def _read(self) -> Iterator[Event]:
        with self.path.open("rb") as stored:
            opener = _ARCHIVES.get(self.path.suffix.lower())
            file = stored if opener is None else opener(stored)
            try:
                is_snapshot = file.peek(1).startswith(snapshots.MAGIC)
            except ARCHIVE_FAULTS as error:
                raise TraceError(1, f"the archive is cut off or damaged: {error}") from None
            size = self.path.stat().st_size

            def reading(lines: int) -> str:
                share = f" ({stored.tell() / size:.0%})" if size else ""
                return f"{self.path.name}: {lines:,} lines{share}"

            if is_snapshot:
                self._unit = "event"
                events = snapshots.read(file)
            else:
                text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
                events, self.has_clock = formats.read(progress.shown_as(reading, text))
            if is_snapshot or not self.has_clock:  # These are read whole before their first event.
                events = progress.shown_as(lambda n: f"{self.path.name}: {n:,} events", events)
            yield from events


def _fullest_device(events: Iterator[Event]) -> int:
    sizes: dict[tuple[int, str], int] = {}
    live: dict[int, int] = collections.defaultdict(int)
    peaks: dict[int, int] = collections.defaultdict(int)
    for event in events:
        device = event.device or 0
        if event.op == "alloc":
            sizes[device, event.block] = event.size
            live[device] += event.size
        elif event.op == "free":
            live[device] -= sizes.pop((device, event.block), 0)
        peaks[device] = max(peaks[device], live[device])
    return max(peaks, key=lambda device: (device >= 0, peaks[device]))
