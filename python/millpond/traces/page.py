"""The page of `millpond view`. It loads nothing, and shows the peak even where scripts are off."""

import base64
import hashlib
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..base.devices import name_of
from ..base.roles import REST, ROLES
from ..base.sizes import in_units
from . import chart, leaks
from .events import Event
from .history import Holder, Moments
from .source import Trace
from .timeline import Timeline

_MOST_ROWS = 30
_LIBRARY_HEADS = ("Library", "At the peak", "Its own peak", "At the end")
_ROLE_COLOURS = ("#332288", "#44aa99", "#ddcc77")
_BACKWARD = " (<backward>:0)"
"""Ends the line of a stack that names a node of autograd's graph."""
_CONTROLS = """<div id="controls" hidden>
<button id="zoom-in">Zoom in</button> <button id="zoom-out">Zoom out</button>
<button id="whole">Show all</button> <button id="to-peak">Go to the peak</button>
<button id="to-failure">Go to a failure</button>
<p class="hint" id="help">Click a moment to see who held what then. Drag or scroll to zoom.
On the chart, ← and → move, by one moment with Shift; + and - zoom, 0 shows all, and P finds the
peak.</p>
</div>"""


def html(trace: Trace, timeline: Timeline) -> str:
    title = escape(trace.path.name + ("" if trace.device is None else f", {name_of(trace.device)}"))
    blocks = timeline.blocks_at_peak()
    holders, moments = timeline.history.condensed()
    failures = f" {timeline.failures:,} request(s) ran out of memory." if timeline.failures else ""
    held = "millpond would hold, in a replay" if timeline.is_replayed else "the pool held"
    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<style>
{Path(__file__).with_suffix(".css").read_text("utf-8")}</style>
<title>{title}</title>
<h1>{title}</h1>
<p id="summary">Peak live <b>{in_units(timeline.peak_live)}</b>, peak held
<b>{in_units(timeline.peak_held)}</b>, over {timeline.allocations:,} allocations.{failures}
{_split(blocks) if any(holder.role for holder in holders) else ""}</p>
{_CONTROLS}
<div id="chart">{chart.svg(timeline, trace.has_clock)}</div>
<p id="legend"></p>
<p class="hint">The colours are live bytes. The line is what {held}.
{_what_is_left_out(len(moments.positions), len(timeline.history))}</p>
{_leaks(timeline, chart.unit_of(timeline, trace.has_clock))}
<h2 id="when">Who held what at the peak</h2>
<p id="totals"></p>
<div id="split"></div>
{_holders(timeline, blocks)}
<h2>Libraries</h2>
{_libraries(timeline, blocks)}
{_outside(timeline) if timeline.outside else ""}
<template id="data">{_packed(_data(trace, timeline, holders, moments))}</template>
<script type="module">{script}</script>
</html>
"""


def _split(blocks: list[Event]) -> str:
    sizes = dict.fromkeys([*ROLES, ""], 0)
    for block in blocks:
        if block.role or block.library == "torch":
            sizes[block.role] += block.size
    parts = (f"{ROLES.get(role, REST)} <b>{in_units(size)}</b>" for role, size in sizes.items())
    return f"<br>PyTorch at the peak: {', '.join(parts)}."


def _what_is_left_out(shown: int, events: int) -> str:
    if shown == events:
        return ""
    return (
        f"Of {events:,} moments the page has {shown:,}: all of those around the peak, and "
        "elsewhere the highest and lowest of each stretch."
    )


def _data(trace: Trace, timeline: Timeline, holders: list[Holder], moments: Moments) -> Any:
    """What the script reads. Holders refer to the other lists by index."""
    libraries = {name: index for index, name in enumerate(timeline.live)}
    roles = {name: index for index, name in enumerate([*ROLES, ""])}
    origins: dict[tuple[str, Any], int] = {}
    for holder in holders:
        origins.setdefault((holder.library, holder.origin), len(origins))
    frames: dict[str, int] = {}

    def numbered(origin: object) -> list[int]:
        lines = origin.split("\n") if isinstance(origin, str) else []
        return [frames.setdefault(line, len(frames)) for line in lines]

    return {
        "unit": chart.unit_of(timeline, trace.has_clock),
        "mostRows": _MOST_ROWS,
        "libraries": [
            {"name": name or "unnamed", "colour": chart.colour(index)}
            for name, index in libraries.items()
        ],
        "roles": [
            {"name": name, "colour": colour}
            for name, colour in zip(ROLES.values(), _ROLE_COLOURS, strict=True)
        ],
        "rest": REST,
        "origins": [
            {"library": libraries[library], "summary": _summary(origin), "stack": numbered(origin)}
            for library, origin in origins
        ],
        "frames": list(frames),
        "holders": [
            {"origin": origins[library, origin], "role": roles[role], "module": module}
            for library, origin, role, module in holders
        ],
        "positionSteps": _differences(moments.positions),
        "heldSteps": _differences(moments.held),
        "changeCounts": moments.change_counts,
        "changedHolders": moments.changed_holders,
        "changedBytes": moments.changed_bytes,
        "changedBlocks": moments.changed_blocks,
        "peak": moments.peak,
        "failures": moments.failures,
    }


def _differences(numbers: list[int]) -> list[int]:
    return [later - earlier for earlier, later in itertools.pairwise([0, *numbers])]


def _packed(data: Any) -> str:
    """As base64, no text of a user's can end the element that holds it."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _table(name: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f'<table id="{name}"><thead><tr><th>{"<th>".join(heads)}<tbody>\n{body}\n</table>'


def _labels(timeline: Timeline) -> dict[str, str]:
    return {
        name: f'<i style="background: {chart.colour(index)}"></i>{escape(name or "unnamed")}'
        for index, name in enumerate(timeline.live)
    }


def _libraries(timeline: Timeline, blocks: list[Event]) -> str:
    at_peak = dict.fromkeys(timeline.live, 0)
    for block in blocks:
        at_peak[block.library] += block.size
    rows = (
        (label, *(in_units(sizes[name]) for sizes in (at_peak, timeline.peaks, timeline.live)))
        for name, label in _labels(timeline).items()
    )
    return _table("libraries", _LIBRARY_HEADS, rows)


def _outside(timeline: Timeline) -> str:
    columns = timeline.outside_at_peak, timeline.outside_peaks, timeline.outside
    rows = (
        (escape(name), *(in_units(sizes.get(name, 0)) for sizes in columns))
        for name in timeline.outside
    )
    return f"<h2>Outside the pool</h2>\n{_table('outside', _LIBRARY_HEADS, rows)}"


def _leaks(timeline: Timeline, unit: str) -> str:
    found = leaks.find(timeline.history, lambda holder: _summary(holder.origin))
    if not found:
        return '<p id="no-leaks">No live bytes keep growing.</p>'
    labels = _labels(timeline)
    rows = (
        (_rate(rate, unit), in_units(size), labels[holder.library], _origin(holder.origin))
        for holder, size, rate in found[:_MOST_ROWS]
    )
    table = _table("leaks", ("Rate", "Reached", "Library", "Which"), rows)
    return f"<h2>Live bytes that keep growing</h2>\n{table}"


def _rate(per_position: float, unit: str) -> str:
    if unit != "seconds":
        return f"{in_units(round(1000 * per_position))} in 1,000 {unit}"
    spans = {"s": 1e9, "min": 60e9, "h": 3600e9}
    name = next((name for name, span in spans.items() if per_position * span >= 1024), "h")
    return f"{in_units(round(per_position * spans[name]))}/{name}"


def _holders(timeline: Timeline, blocks: list[Event]) -> str:
    """Blocks go together if they have one stack or, without stacks, one size."""
    groups: dict[tuple[str, str | int], list[Event]] = {}
    for block in blocks:
        groups.setdefault((block.library, block.stack or block.size), []).append(block)
    ranked = sorted(groups.values(), key=lambda group: -sum(block.size for block in group))

    def amounts(group: list[Event]) -> tuple[str, ...]:
        size = sum(block.size for block in group)
        return in_units(size), f"{size / max(timeline.peak_live, 1):.1%}", f"{len(group):,}"

    labels = _labels(timeline)
    rows = [
        (*amounts(group), labels[group[0].library], _origin(group[0].stack or group[0].size))
        for group in ranked[:_MOST_ROWS]
    ]
    if rest := [block for group in ranked[_MOST_ROWS:] for block in group]:
        rows.append((*amounts(rest), "", "all the others"))
    return _table("holders", ("Bytes", "Share", "Blocks", "Library", "Which"), rows)


def _origin(origin: str | int | range | None) -> str:
    summary = escape(_summary(origin))
    if not isinstance(origin, str):
        return summary
    return f"<details><summary>{summary}</summary><pre>{escape(origin)}</pre></details>"


def _summary(origin: str | int | range | None) -> str:
    if origin is None:
        return "lesser sites"
    if isinstance(origin, int):
        return f"{origin:,} bytes each"
    if isinstance(origin, range):
        return f"{origin.start:,} to {origin.stop - 1:,} bytes each"
    lines = origin.split("\n")
    frames = [line for line in lines if not line.endswith(_BACKWARD)]
    users = [
        one for one in frames if ".py:" in one and not re.search("/(site|dist)-packages/", one)
    ]
    nodes = [line.removesuffix(_BACKWARD) for line in lines if line.endswith(_BACKWARD)]
    return ", in ".join((users or frames)[:1] + nodes[:1])
