"""Giving memory back, and being refused it."""

import contextlib
import random
import statistics

import torch

from .tools import MIB, Figures, block, case, figures, filled, log_uniform, timed


def _held_by_survivors(temporary: int, survivor: int) -> Figures:
    kept = [pair[1] for pair in [(block(temporary), block(survivor)) for _ in range(2000)]]
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    del kept
    return figures(held=held)


@case
def survivors() -> Figures:
    """Of 2,000 pairs of a 14 MiB and a 2 MiB tensor, the large ones go."""
    return _held_by_survivors(14 * MIB, 2 * MIB)


@case
def survivors_of_one_band() -> Figures:
    """The same with 9 MiB and 1.5 MiB, which the pool puts on the same pages."""
    return _held_by_survivors(9 * MIB, 3 * MIB // 2)


@case
def empty_cache_each_step() -> Figures:
    """A 10 ms step with 5 GiB of activations."""
    weights = torch.ones(64 * MIB, device="cuda", requires_grad=True)

    def step() -> None:
        x = weights
        for _ in range(16):
            x = x.sin()
        x.sum().backward()
        weights.grad = x = None
        torch.cuda.empty_cache()

    return figures(statistics.median(timed(step) for _ in range(15)))


@case
def empty_cache_with_survivors() -> Figures:
    """Each step has 3 GiB of changing temporaries, and one result among them stays for good."""
    chooser, results = random.Random(6), []

    def step() -> None:
        batch = [filled(log_uniform(chooser, 18 * MIB, 200 * MIB)) for _ in range(40)]
        results.append(min(batch, key=len))
        batch.clear()
        torch.cuda.empty_cache()

    ms = statistics.median(timed(step) for _ in range(40))
    return figures(ms, torch.cuda.memory_reserved())


@case
def refusal() -> Figures:
    """1,000 MiB are asked for with 900 free, as a search for a batch size does."""

    def ask() -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            block(1000 * MIB)

    block(1)
    taken = block((torch.cuda.mem_get_info()[0] - 900 * MIB) // (16 * MIB) * 16 * MIB)
    return figures(statistics.median(timed(ask) for _ in range(5)), taken.nbytes)
