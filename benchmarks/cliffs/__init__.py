"""Programs written to make an allocator slow or large. Each needs a process of its own."""

from . import calls, graphs, independence, pinned, releasing, sizes, streams, workers
from .tools import CASES

__all__ = [
    "CASES",
    "calls",
    "graphs",
    "independence",
    "pinned",
    "releasing",
    "sizes",
    "streams",
    "workers",
]
