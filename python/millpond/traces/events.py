"""What every kind of trace is read into."""

from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    place: int
    """Its line, or its number in a snapshot."""
    op: str
    """alloc, free, trim (down to `size` bytes), close (a private pool), oom, role, or outside
    (`library` now holds `size` bytes outside the pool)."""
    block: str = ""
    size: int = 0
    stream: str = "0"
    library: str = ""
    device: int | None = None
    time: int | None = None
    """Nanoseconds, or a lifetime's own steps."""
    held: int | None = None
    """What the recorded pool held."""
    pool: int = 0
    stack: str = ""
    """A line of "function (file:line)" for each frame, innermost first."""
    role: str = ""
    """What the block is to a model: a key of `ROLES`."""
    module: str = ""
    """The module in which it has that role, if known."""


class TraceError(ValueError):
    """A fault at a place in a trace. Whoever knows the file's name adds it."""

    def __init__(self, place: int, fault: str) -> None:
        super().__init__(fault)
        self.place = place

    def in_file(self, path: Path, unit: str) -> ValueError:
        return ValueError(f"{path}, {unit} {self.place}: {self}")


def shown(text: object) -> str:
    """A user's value for a message: short, and on one line."""
    quoted = repr(text)
    return quoted if len(quoted) <= 40 else f"{quoted[:37]}..."
