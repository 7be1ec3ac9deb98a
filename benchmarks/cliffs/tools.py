"""What the cases are made of."""

import math
import random
import time
from collections.abc import Callable
from typing import Any

import cupy
import torch

import millpond

KIB, MIB, GIB = 2**10, 2**20, 2**30
_CYCLES_PER_SECOND = 1.98e9

Figures = dict[str, float]
Case = Callable[[], Figures]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function


def block(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def filled(size: int, value: int = 1) -> torch.Tensor:
    return torch.full((size // 4,), value, dtype=torch.int32, device="cuda")


def keep_busy(seconds: float) -> None:
    """With a kernel of one thread, so that other streams can run beside it."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def log_uniform(chooser: random.Random, low: int, high: int) -> int:
    return int(math.exp(chooser.uniform(math.log(low), math.log(high))))


def timed(function: Callable[..., object], *arguments: Any) -> float:
    """Milliseconds, until the GPU is idle."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*arguments)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def warm_ms(steps: Callable[[int], object], count: int) -> float:
    steps(count // 4)
    return timed(steps, count)


def host_ms(function: Callable[..., object], *arguments: Any) -> float:
    """Until the call returns, whatever the GPU is doing."""
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e3


def leave_free(size: int) -> None:
    """Takes the rest of the card, past any allocator."""
    cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] - size)


def is_ours() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "millpond")


def held_by_both() -> int:
    if is_ours():
        return millpond.stats().peak_held_bytes
    return torch.cuda.max_memory_reserved() + cupy.get_default_memory_pool().total_bytes()


def figures(ms: float | None = None, held: int | None = None) -> Figures:
    """Held is the peak, unless it is given."""
    result: Figures = {"held_mib": (held or torch.cuda.max_memory_reserved()) // MIB}
    return result if ms is None else result | {"ms": round(ms, 2)}
