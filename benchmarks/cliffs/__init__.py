"""Programs written to make an allocator slow or large. Each needs a process of its own."""

from . import graphs, independence, pinned, releasing, sizes, streams, workers
from .tools import CASES

__all__ = ["CASES", "graphs", "independence", "pinned", "releasing", "sizes", "streams", "workers"]
