"""Ever-changing sizes on the host device, whose pages and views are real mappings."""

import random
import time
from pathlib import Path

from millpond import _native
from millpond._native import HOST

MOST_LIVE = 4 * 2**30
MOST_BLOCKS = 5000


def phase(chooser: random.Random, streams: list[int], blocks: list[tuple[int, int]]) -> int:
    """Allocate in a new range of sizes, up to a new total. Gives the number of allocations."""
    smallest = chooser.uniform(8, 26)
    largest = min(smallest + chooser.uniform(0.1, 12), 30)
    ceiling, count = chooser.uniform(0.3, 1) * MOST_LIVE, chooser.randint(100, 3000)
    live = sum(size for _, size in blocks)
    for _ in range(count):
        size = int(2 ** chooser.uniform(smallest, largest))
        while live + size > ceiling or len(blocks) == MOST_BLOCKS:
            address, freed = blocks.pop(chooser.randrange(len(blocks)))
            _native.free(address)
            live -= freed
        blocks.append((_native.allocate(HOST, size, chooser.choice(streams), "churn"), size))
        live += size
    return count


def samples(seconds: float, count: int) -> list[dict[str, float]]:
    """The highest values, or the rates, in each of `count` stretches."""
    chooser = random.Random(0)
    streams = [_native.create_stream(HOST) for _ in range(4)]
    blocks: list[tuple[int, int]] = []
    rows = []
    for _ in range(count):
        _native.reset_peaks(HOST)
        start, mapped = time.monotonic(), _native.stats(HOST)["pages_mapped"]
        allocations = addresses = resident = mappings = 0
        while (spent := time.monotonic() - start) < seconds / count:
            allocations += phase(chooser, streams, blocks)
            status = Path("/proc/self/status").read_text().split()
            addresses = max(addresses, 1024 * int(status[status.index("VmSize:") + 1]))
            resident = max(resident, 1024 * int(status[status.index("VmRSS:") + 1]))
            mappings = max(mappings, Path("/proc/self/maps").read_text().count("/memfd:"))
        stats = _native.stats(HOST)
        rows.append(
            {
                "held / live": stats["peak_held_bytes"] / stats["peak_live_bytes"],
                "mappings at once": mappings,
                "addresses, GiB": addresses / 2**30,
                "resident, MiB": resident / 2**20,
                "allocations / s": allocations / spent,
                "mappings made / s": (stats["pages_mapped"] - mapped) / spent,
            }
        )
    return rows
