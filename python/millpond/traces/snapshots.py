"""PyTorch's memory snapshots, as `torch.cuda.memory._dump_snapshot` writes them."""

import functools
import itertools
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NoReturn

from .events import Event, TraceError, shown

MAGIC = b"\x80"

_ALIGNMENT = 512


class _DataOnly(pickle.Unpickler):
    """All that a pickle can call, it has to get from here."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {shown(f'{module}.{name}')}")


def read(file: IO[bytes]) -> Iterator[Event]:
    try:
        snapshot = _DataOnly(file).load()
    except Exception as error:  # The pickle module documents no complete list.
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise TraceError(1, f"it is not a whole snapshot of plain data: {cause}") from None
    place = 1
    try:
        if isinstance(snapshot, list):  # torch.cuda.memory_snapshot() gives only the segments.
            snapshot = {"segments": snapshot}
        traces = dict(enumerate(snapshot.get("device_traces", [])))
        at_end = _live_at_end(snapshot["segments"])
        for device in sorted({*traces, *at_end}):
            for op, entry in _history(traces.get(device, []), at_end.get(device, [])):
                time = _number(entry, "time_us") * 1000 if "time_us" in entry else None
                block = "" if op == "oom" else hex(_number(entry, "addr"))
                stream = str(_number(entry, "stream"))
                stack = (
                    "\n".join(map(_frame_text, entry.get("frames", []))) if op == "alloc" else ""
                )
                yield Event(
                    place,
                    op,
                    block,
                    _number(entry, "size"),
                    stream,
                    "torch",
                    device,
                    time,
                    stack=stack,
                )
                place += 1
    except KeyError as error:
        raise TraceError(place, f"the field {error} is missing") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise TraceError(place, f"it is not laid out as a snapshot: {error}") from None


def _number(entry: Any, field: str) -> int:
    if not isinstance(value := entry[field], int) or not 0 <= value < 2**63:
        raise ValueError(f"{field} is a whole number from 0 to 2**63 - 1, not {shown(value)}")
    return value


def _frame_text(frame: Any) -> str:
    return f"{frame['name']} ({frame['filename']}:{frame['line']})"


def _live_at_end(segments: Any) -> dict[int, list[Any]]:
    """For each device, as entries of a history."""
    live: dict[int, list[Any]] = {}
    for segment in segments:
        address = _number(segment, "address")
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                entry = {"addr": block.get("address", address), "stream": segment["stream"]}
                entry["size"] = block.get("requested_size", block["size"])
                entry["frames"] = block.get("frames", [])
                live.setdefault(_number(segment, "device"), []).append(entry)
            address += _number(block, "size")
    return live


def _history(entries: list[Any], at_end: list[Any]) -> Iterator[tuple[str, Any]]:
    """PyTorch keeps only the latest entries, so the blocks from before those come first."""
    has_requests = any(entry["action"] == "free_requested" for entry in entries)
    ops = {"alloc": "alloc", "free_requested" if has_requests else "free_completed": "free"}
    seen = set()
    for entry in itertools.chain((entry for entry in entries if entry["action"] in ops), at_end):
        if entry["addr"] not in seen and entry.get("action") != "alloc":
            yield "alloc", {key: value for key, value in entry.items() if key != "time_us"}
        seen.add(entry["addr"])
    ops["oom"] = "oom"
    yield from ((ops[entry["action"]], entry) for entry in entries if entry["action"] in ops)


def write(events: Iterable[Event], file: IO[bytes]) -> None:
    """One device's checked events, as device 0. Each block is a segment of its own."""
    history: list[dict[str, Any]] = []
    live: dict[str, dict[str, Any]] = {}
    streams = {"0": 0}
    frames_of = functools.cache(_frames)
    address = _ALIGNMENT
    for event in events:
        time = {"time_us": (event.time or 0) // 1000}
        if event.op == "alloc":
            stream = streams.setdefault(event.stream, len(streams))
            frames = frames_of(event.stack, event.library)
            entry = {"addr": address, "size": event.size, "stream": stream, "frames": frames}
            live[event.block] = entry
            address += (event.size // _ALIGNMENT + 1) * _ALIGNMENT
            actions = ["segment_alloc", "alloc"]
        elif event.op == "free":
            entry = live.pop(event.block)
            actions = ["free_requested", "free_completed", "segment_free"]
        else:
            continue
        history += ({"action": action, **entry, **time} for action in actions)
    segments = [_segment(**entry) for entry in live.values()]
    # The viewer's own unpickler knows this protocol.
    pickle.dump({"segments": segments, "device_traces": [history]}, file, protocol=4)


def _frames(stack: str, library: str) -> list[dict[str, Any]]:
    frames = [
        {"name": match[1], "filename": match[2], "line": int(match[3])}
        for match in re.finditer(r"(?m)^(.*?) \((.*):([0-9]{1,9})\)$", stack)
    ]
    return [{"name": library or "allocate", "filename": "millpond", "line": 0}, *frames]


def _segment(addr: int, size: int, stream: int, frames: list[Any]) -> dict[str, Any]:
    common = {"address": addr, "requested_size": size, "frames": frames}
    return {
        **common,
        **dict.fromkeys(("total_size", "allocated_size", "active_size"), size),
        "device": 0,
        "stream": stream,
        "segment_type": "small" if size <= 2**20 else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "blocks": [{**common, "size": size, "state": "active_allocated"}],
    }
