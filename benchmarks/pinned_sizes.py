"""Sequences of pinned buffers, most of them meant to leave gaps in the pinned pool."""

import collections
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import millpond

MIB = 2**20
# How many are live, and the size in MiB of each in turn. The oldest is freed first.
CASES: dict[str, tuple[int, Callable[[random.Random], list[float]]]] = {
    "One at a time, 1 to 600 MiB": (1, lambda r: [r.uniform(1, 600) for _ in range(300)]),
    "One at a time, each 1% larger": (1, lambda r: [50 * 1.01**n for n in range(230)]),
    "The same, from 400 MiB": (1, lambda r: [400 * 1.01**n for n in range(230)]),
    "2 live, 20 to 300 MiB": (2, lambda r: [r.uniform(20, 300) for _ in range(2000)]),
    "4 live, 20 to 200 MiB": (4, lambda r: [r.uniform(20, 200) for _ in range(2000)]),
    "16 live, 5 to 60 MiB": (16, lambda r: [r.uniform(5, 60) for _ in range(4000)]),
    "100 live, 1 KiB to 32 MiB": (100, lambda r: [2 ** r.uniform(-10, 5) for _ in range(20_000)]),
    "100 live, all 9 MiB": (100, lambda r: [9] * 500),
    "8 live, all 32 MiB": (8, lambda r: [32] * 500),
}


class Outcome(NamedTuple):
    peak_live: int
    peak_held: int
    seconds: float


def play(case: str) -> Outcome:
    millpond.install()
    torch.cuda.init()
    torch.empty(1, pin_memory=True)
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_host_memory_stats()
    most, sizes = CASES[case]
    buffers: collections.deque[torch.Tensor] = collections.deque()
    live, peak_live, seconds = 0, 0, 0.0
    for size in sizes(random.Random(0)):
        start = time.perf_counter()
        if len(buffers) == most:
            live -= buffers.popleft().nbytes
        buffers.append(torch.empty(int(size * MIB), dtype=torch.uint8, pin_memory=True))
        seconds += time.perf_counter() - start
        live += buffers[-1].nbytes
        peak_live = max(peak_live, live)
    # Resident bytes would leave out the shared pages that this process has not touched.
    return Outcome(peak_live, torch.cuda.host_memory_stats()["allocated_bytes.peak"], seconds)
