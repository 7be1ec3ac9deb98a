"""The page of `millpond view`. It has no script, and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape

from ..base.devices import name_of
from ..base.sizes import in_units
from . import chart
from .events import Event
from .source import Trace
from .timeline import Timeline

_MOST_ROWS = 30
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1000px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 2em }
svg text { fill: currentColor; font-size: 13px }
.grid { stroke: #8884 } .held { fill: none; stroke: currentColor; stroke-width: 1.5 }
.peak { stroke: currentColor; stroke-dasharray: 3 4 }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3em .7em; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
th, td { white-space: nowrap } th:last-child, td:last-child { white-space: normal; width: 100% }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em }
summary { cursor: pointer } pre { white-space: pre-wrap; margin: .3em 0 }
</style>
"""


def html(trace: Trace, timeline: Timeline) -> str:
    title = escape(trace.path.name + ("" if trace.device is None else f", {name_of(trace.device)}"))
    blocks = timeline.blocks_at_peak()
    failures = f" {timeline.failures:,} request(s) ran out of memory." if timeline.failures else ""
    held = "millpond would hold, in a replay" if timeline.is_replayed else "the pool held"
    return f"""{_HEAD}<title>{title}</title>
<h1>{title}</h1>
<p id="summary">Peak live <b>{in_units(timeline.peak_live)}</b>, peak held
<b>{in_units(timeline.peak_held)}</b>, over {timeline.allocations:,} allocations.{failures}</p>
{chart.svg(timeline, trace.has_clock)}
<p>The colours are each library's live bytes. The line is what {held}.</p>
<h2>Libraries</h2>
{_libraries(timeline, blocks)}
<h2>Who held what at the peak</h2>
{_holders(timeline, blocks)}
</html>
"""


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
    return _table("libraries", ("Library", "At the peak", "Its own peak", "At the end"), rows)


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
    rows = [(*amounts(g), labels[g[0].library], _origin(g[0])) for g in ranked[:_MOST_ROWS]]
    if rest := [block for group in ranked[_MOST_ROWS:] for block in group]:
        rows.append((*amounts(rest), "", "all the others"))
    return _table("holders", ("Bytes", "Share", "Blocks", "Library", "Which"), rows)


def _origin(block: Event) -> str:
    if not block.stack:
        return f"{block.size:,} bytes each"
    frames = block.stack.split("\n")
    users = next((f for f in frames if ".py:" in f and "-packages/" not in f), frames[0])
    return f"<details><summary>{escape(users)}</summary><pre>{escape(block.stack)}</pre></details>"
