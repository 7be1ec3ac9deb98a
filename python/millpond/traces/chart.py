"""A timeline as still SVG: live bytes stacked by library, under the line of held bytes."""

import math
from collections.abc import Iterator
from html import escape

from ..base.sizes import in_units
from .timeline import Timeline

_COLOURS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#ccbb44", "#ee6677", "#999999")
_WIDTH, _HEIGHT = 1000, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 85, 965, 25, 315


def colour(library_index: int) -> str:
    return _COLOURS[library_index % len(_COLOURS)]


def unit_of(timeline: Timeline, has_clock: bool) -> str:
    """Of the horizontal axis. For seconds, positions count nanoseconds."""
    if not timeline.has_times:
        return "events"
    return "seconds" if has_clock else "steps"


def svg(timeline: Timeline, has_clock: bool) -> str:
    width = timeline.column_width
    length = (timeline.end // width + 1) * width
    ceiling = max(timeline.peak_held, timeline.peak_live, 4)

    def x(position: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * position / length, 1)

    def y(size: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / ceiling, 1)

    parts = []
    for size in range(0, ceiling + 1, 2 ** math.ceil(math.log2(ceiling / 6)) if ceiling > 6 else 1):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(size)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(size) + 4, "end", in_units(size)))
    unit = unit_of(timeline, has_clock)
    for position in range(0, length + 1, _round_step(length / 8)):
        label = f"{position / 1e9:g}" if unit == "seconds" else f"{position:,}"
        parts.append(_text(x(position), _BOTTOM + 18, "middle", label))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", unit))

    steps = list(_steps(timeline))
    for index, library in reversed(list(enumerate(timeline.live))):
        outline = "".join(f"V{y(sum(live[: index + 1]))}H{x(end)}" for end, live, _ in steps)
        parts.append(
            f'<path class="live" fill="{colour(index)}" d="M{_LEFT} {_BOTTOM}{outline}V{_BOTTOM}Z">'
            f"<title>{escape(library or 'live')}</title></path>"
        )
    outline = "".join(f"V{y(held)}H{x(end)}" for end, _, held in steps)
    parts.append(f'<path class="held" d="M{_LEFT} {_BOTTOM}{outline}"><title>held</title></path>')
    peak = x((timeline.peak_position // width + 0.5) * width)
    parts.append(f'<path class="peak" d="M{peak} {_TOP - 6}V{_BOTTOM}"/>')
    parts.append(_text(peak, _TOP - 10, "middle", "peak"))
    label = 'role="img" aria-label="Live and held bytes over time"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(parts)}</svg>'


def _steps(timeline: Timeline) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Where each level ends, its live bytes and its held. A column shows its highest moment."""
    indices = list(timeline.columns)
    for index, following in zip(indices, [*indices[1:], 0], strict=False):
        column = timeline.columns[index]
        yield (index + 1) * timeline.column_width, column.highest, column.highest_held
        if following > index + 1:
            yield following * timeline.column_width, column.last, column.last_held


def _round_step(least: float) -> int:
    steps = (digit * 10**power for power in range(20) for digit in (1, 2, 5))
    return int(next(step for step in steps if step >= least))


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'
