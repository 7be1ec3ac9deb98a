"""The holders of a trace whose live bytes keep growing, as `run --leaks` would find them."""

from collections.abc import Callable
from typing import NamedTuple

from .history import History, Holder


class Leak(NamedTuple):
    holder: Holder
    """The fastest-growing of those that share its line."""
    size: int
    """What it has reached."""
    rate: float
    """In bytes for each unit of the trace's positions."""


def find(history: History, line_of: Callable[[Holder], object]) -> list[Leak]:
    """One for each library and line, the fastest first."""
    lines: dict[object, Leak] = {}
    for leak in sorted((Leak(*found) for found in history.growing()), key=lambda leak: -leak.rate):
        key = leak.holder.library, line_of(leak.holder)
        known = lines.get(key, Leak(leak.holder, 0, 0))
        lines[key] = Leak(known.holder, known.size + leak.size, known.rate + leak.rate)
    return sorted(lines.values(), key=lambda leak: -leak.rate)
