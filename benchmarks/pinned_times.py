"""The time of one pinned tensor: a first one, and warm ones of several kinds."""

import collections
import functools
import random
import time
import timeit

import torch

import millpond

GIB = 2**30
_chooser = random.Random(0)
_MIXED = [int(2 ** _chooser.uniform(6, 25)) for _ in range(1000)]
# The sizes in turn, how many stay live, and whether each is copied to the GPU.
WARM = {
    "Warm 4 GiB, us": ([4 * GIB] * 1000, 0, False),
    "Warm, 64 B to 32 MiB, us": (_MIXED, 0, False),
    "The same, 50 live, us": (_MIXED, 50, False),
    "Warm, with a copy, us": ([256] * 1000, 0, True),
}


@functools.cache
def _target() -> torch.Tensor:
    millpond.install()
    return torch.empty(256, dtype=torch.uint8, device="cuda")


def first_seconds() -> float:
    _target()
    torch._C._host_emptyCache()
    start = time.perf_counter()
    torch.empty(4 * GIB, dtype=torch.uint8, pin_memory=True)
    return time.perf_counter() - start


def warm_microseconds(case: str) -> float:
    (sizes, live, copies), target = WARM[case], _target()
    buffers: collections.deque[torch.Tensor] = collections.deque(maxlen=live)

    def round_of_sizes() -> None:
        for size in sizes:
            buffers.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))

    def round_of_copies() -> None:
        for size in sizes:
            target.copy_(torch.empty(size, dtype=torch.uint8, pin_memory=True), non_blocking=True)

    times = timeit.repeat(round_of_copies if copies else round_of_sizes, number=1, repeat=5)
    return min(times) / len(sizes) * 1e6
