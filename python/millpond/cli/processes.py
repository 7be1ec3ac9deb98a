"""Who holds each GPU, as rows for programs and as cells for people."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import _native
from ..base.sizes import in_units

Row = dict[str, Any]
NOBODY = "No process of yours has used a millpond pool, and NVML lists no other."
_ALWAYS = ("rank", "live_bytes", "held_bytes", "peak_live_bytes", "peak_held_bytes")
_LEAST_SHOWN_WAIT = 0.05


class Column(NamedTuple):
    title: str
    cells: list[str]
    is_number: bool = False


def rows() -> list[Row]:
    """By GPU, the largest first. A figure "by_library/torch" becomes row["by_library"]["torch"]."""
    found = []
    for pid, runs_millpond, device, gpu, figures in _native.list_processes():
        row: Row = dict.fromkeys(_ALWAYS)
        for name, value in figures.items():
            group, _, part = name.partition("/")
            if group.startswith("by_"):
                row.setdefault(group, {})[part] = value
            elif name.endswith("_nanoseconds"):
                row[name.removesuffix("nanoseconds") + "seconds"] = value / 1e9
            else:
                row[name] = value
        identity = {"pid": pid, "device": device, "gpu": gpu, "millpond": runs_millpond}
        found.append({**identity, **row, **identity, "command": _command_of(pid)})
    return sorted(found, key=lambda row: (row["gpu"] or "~", -_size_of(row), row["pid"]))


def columns(rows: list[Row]) -> list[Column]:
    """One for each figure that any row has, so a newer process's figures show too."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = [
        Column("PID", [str(row["pid"]) for row in rows], is_number=True),
        Column("GPU", [(row["gpu"] or "-").removeprefix("GPU-")[:8] for row in rows]),
        Column("DEVICE", [_device_of(row) for row in rows]),
    ]
    if any(row["rank"] is not None for row in rows):
        table.insert(1, _figures("RANK", rows, "rank", str))
    for name in names:
        if name.endswith("_bytes") and not name.startswith("by_"):
            table.append(_figures(_title(name.removesuffix("_bytes")), rows, name, in_units))
    if any(row.get("failures") for row in rows):
        table.append(_figures("FAILURES", rows, "failures", str))
    if any(row.get("wait_seconds", 0) >= _LEAST_SHOWN_WAIT for row in rows):
        table.append(_figures("WAITED", rows, "wait_seconds", "{:.1f} s".format))
    for name in names:
        if name.startswith("by_"):
            table.append(Column(_title(name), [_parts(row.get(name, {})) for row in rows]))
    return [*table, Column("COMMAND", [_printable(row["command"] or "-") for row in rows])]


def _figures(title: str, rows: list[Row], name: str, shown: Callable[[Any], str]) -> Column:
    cells = ["-" if row.get(name) is None else shown(row[name]) for row in rows]
    return Column(title, cells, is_number=True)


def _command_of(pid: int) -> str | None:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:  # It has exited, or is in another container.
        return None
    return os.fsdecode(words.rstrip(b"\0").replace(b"\0", b" "))


def _size_of(row: Row) -> int:
    return int(row.get("total_bytes") or row["held_bytes"] or 0)


def _device_of(row: Row) -> str:
    return str(row["device"] or ("no answer" if row["millpond"] else "-"))


def _title(name: str) -> str:
    return _printable(name.replace("_", " ").upper())


def _parts(sizes: dict[str, int]) -> str:
    largest_first = sorted(sizes.items(), key=lambda part: -part[1])
    return ", ".join(f"{_printable(name)} {in_units(size)}" for name, size in largest_first) or "-"


def _printable(text: str) -> str:
    """Another process's text must not move the cursor, or begin a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
