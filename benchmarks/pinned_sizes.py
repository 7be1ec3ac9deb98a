"""Sequences of pinned buffers, most of them meant to leave gaps in the pinned pool."""

import collections
import random
from collections.abc import Callable
from typing import Any

import millpond
from millpond import _native

MIB = 2**20
# How many are live, and the size in MiB of each in turn. The oldest is freed first.
CASES: dict[str, tuple[int, Callable[[random.Random], list[float]]]] = {
    "One at a time, 1 to 600 MiB": (1, lambda r: [r.uniform(1, 600) for _ in range(300)]),
    "One at a time, each 1% larger": (1, lambda r: [50 * 1.01**n for n in range(230)]),
    "2 live, 20 to 300 MiB": (2, lambda r: [r.uniform(20, 300) for _ in range(2000)]),
    "4 live, 20 to 200 MiB": (4, lambda r: [r.uniform(20, 200) for _ in range(2000)]),
    "16 live, 5 to 60 MiB": (16, lambda r: [r.uniform(5, 60) for _ in range(4000)]),
    "100 live, 1 KiB to 32 MiB": (100, lambda r: [2 ** r.uniform(-10, 5) for _ in range(20_000)]),
    "100 live, all 9 MiB": (100, lambda r: [9] * 500),
    "8 live, all 32 MiB": (8, lambda r: [32] * 500),
}


def play(case: str, allocate: Callable[[int], Any], free: Callable[[Any], object]) -> None:
    live, sizes = CASES[case]
    buffers: collections.deque[Any] = collections.deque()
    for size in sizes(random.Random(0)):
        if len(buffers) == live:
            free(buffers.popleft())
        buffers.append(allocate(int(size * MIB)))


def on_the_pool(case: str) -> millpond.Stats:
    play(case, lambda size: _native.allocate_pinned(0, size), _native.free_pinned)
    return millpond.stats("pinned")


def held_by_powers_of_two(case: str) -> int:
    """By the rule of PyTorch's and CuPy's caches: a free list for each power, and none shrinks."""
    made: list[int] = []
    idle: collections.Counter[int] = collections.Counter()

    def allocate(size: int) -> int:
        power = 1 << (size - 1).bit_length()
        if idle[power]:
            idle[power] -= 1
        else:
            made.append(power)
        return power

    play(case, allocate, lambda power: idle.update([power]))
    return sum(made)
