"""The kinds of trace that are CSV."""

import heapq
import re
from array import array
from collections.abc import Iterable, Iterator

from ..base.roles import ROLES
from .events import Event, TraceError, shown
from .table import Table, whole_number

RECORDING_VERSION = 2
"""The newest. Version 1 has no roles, and nothing outside the pool."""

_PLAIN = ("op", "id", "bytes", "stream")
_RECORDING = (*_PLAIN, "library", "device", "time", "held", "pool", "stack")
_LIFETIMES = ("id", "lower", "upper", "size")
_RMM = ("action", "pointer", "size", "stream")
_DAY = 24 * 3600 * 10**9


def read(lines: Iterable[str]) -> tuple[Iterator[Event], bool]:
    """The events, and whether their times are nanoseconds."""
    readers = {_RECORDING: _recording, _PLAIN: _plain, _LIFETIMES: _lifetimes, _RMM: _rmm}
    table = Table(lines, list(readers))
    for line, title in enumerate(table.titles, 1):
        if version := re.search(r"(?i)# millpond recording ([0-9]{1,9})", title):
            if not 1 <= int(version[1]) <= RECORDING_VERSION:
                raise TraceError(line, f"a version {version[1]} recording needs a newer millpond")
            if table.kind != _RECORDING:
                fault = f"the header must name {','.join(_RECORDING)}, once each"
                raise TraceError(len(table.titles) + 1, fault)
    return readers[table.kind](table), table.kind != _LIFETIMES


def _required(line: int, column: str, text: str) -> str:
    if not text:
        raise TraceError(line, f"the {column} is empty")
    return text


def _plain(table: Table) -> Iterator[Event]:
    for line, (op, block, size, stream) in table.rows():
        if (op := op.lower()) not in ("alloc", "free"):
            raise TraceError(line, f"the op is alloc or free, not {shown(op)}")
        if op == "alloc":
            _required(line, "stream", stream)
        elif not size:
            size = "0"
        yield Event(
            line, op, _required(line, "id", block), whole_number(line, "bytes", size), stream
        )


def _recording(table: Table) -> Iterator[Event]:
    stacks = {"": ""}
    held_on: dict[int, int] = {}
    for line, (op, block, size, stream, library, on, time, held, pool, stack) in table.rows():
        if (op := op.lower()) == "stack":
            stacks[block] = stack.replace("\r\n", "\n")
            continue
        if op in ROLES:
            device = -1 if on == "-1" else whole_number(line, "device", on)
            block = _required(line, "id", block)
            yield Event(line, "role", block, device=device, role=op, module=stack)
            continue
        if op not in ("alloc", "free", "trim", "close", "oom", "outside"):
            raise TraceError(line, f"a recording has no op {shown(op)}")
        if stack not in stacks:
            raise TraceError(line, f"stack {shown(stack)} has no row of its own above")
        device = -1 if on == "-1" else whole_number(line, "device", on)
        if held:
            held_on[device] = whole_number(line, "held", held)
        yield Event(
            line,
            op,
            _required(line, "id", block) if op in ("alloc", "free") else "",
            whole_number(line, "bytes", size) if size or op in ("alloc", "outside") else 0,
            _required(line, "stream", stream) if op == "alloc" else "",
            library,
            device,
            whole_number(line, "time", time),
            held_on.get(device, 0),
            whole_number(line, "pool", pool) if pool else 0,
            stacks[stack],
        )


def _lifetimes(table: Table) -> Iterator[Event]:
    """A block lives from `lower` up to, and not at, `upper`."""
    lines, uppers, sizes = array("q"), array("q"), array("q")
    starts = []  # With the index in the low bits: ten million tuples would take gigabytes.
    total = 0
    for line, (name, lower, upper, size) in table.rows():
        count = whole_number(line, "size", size)
        if count == total and name.lower() in ("total", "totals", "grand total"):
            continue  # A spreadsheet's sum of the rows above.
        total += count
        start, end = whole_number(line, "lower", lower), whole_number(line, "upper", upper)
        if end < start:
            raise TraceError(line, f"upper ({end}) is before lower ({start})")
        starts.append(start << 32 | len(lines))
        lines.append(line)
        uppers.append(end)
        sizes.append(count)
    starts.sort()
    ends: list[int] = []

    def frees(before: float) -> Iterator[Event]:
        while ends and ends[0] < before:
            time, index = divmod(heapq.heappop(ends), 2**32)
            yield Event(lines[index], "free", str(index), time=time)

    for packed in starts:
        time, index = divmod(packed, 2**32)
        yield from frees(time + 1 << 32)
        yield Event(lines[index], "alloc", str(index), sizes[index], time=time)
        heapq.heappush(ends, uppers[index] << 32 | index)
    yield from frees(float("inf"))


def _rmm(table: Table) -> Iterator[Event]:
    ops = {"allocate": "alloc", "free": "free", "allocate failure": "oom"}
    time: int | None = None
    for line, (action, pointer, size, stream, *clock) in table.rows("time"):
        if (op := ops.get(action.lower())) is None:
            raise TraceError(line, f"the action is {' or '.join(ops)}, not {shown(action)}")
        if clock and (now := _time_of_day(clock[0])) is not None:
            time = now if time is None else now + round((time - now) / _DAY) * _DAY
        if (stream := stream.lower()) in ("0x0", "0x1", "(nil)"):
            stream = "0"
        # Empty blocks all have the null pointer.
        if count := whole_number(line, "size", size):
            yield Event(
                line,
                op,
                _required(line, "pointer", pointer.lower()),
                count,
                stream,
                "rmm",
                time=time,
            )


def _time_of_day(text: str) -> int | None:
    match = re.fullmatch(r"(\d\d?):(\d\d):(\d\d)(?:[.:,](\d{1,9}))?", text)
    if match is None:
        return None
    seconds = int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3])
    return seconds * 10**9 + int((match[4] or "").ljust(9, "0"))
