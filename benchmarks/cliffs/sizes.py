"""Sizes that keep changing, so that holes seldom fit."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .tools import (
    GIB,
    KIB,
    MIB,
    Figures,
    block,
    case,
    figures,
    filled,
    keep_busy,
    leave_free,
    log_uniform,
    timed,
)


@case
def growing_cat() -> Figures:
    """x = cat([x, chunk]), from 4 MiB to 1.6 GiB."""
    chunk = torch.ones(MIB, device="cuda")
    torch.cat([chunk, chunk])

    def steps() -> None:
        x = chunk
        for _ in range(400):
            x = torch.cat([x, chunk])

    return figures(timed(steps) + timed(steps))


def _drift(stream_count: int, seed: int) -> Figures:
    chooser, streams = random.Random(seed), [torch.cuda.Stream() for _ in range(stream_count)]
    live: list[torch.Tensor | None] = [None] * 24

    def steps() -> None:
        for _ in range(150):
            high = log_uniform(chooser, 256 * KIB, GIB)
            for _ in range(300):
                with torch.cuda.stream(chooser.choice(streams)):
                    live[chooser.randrange(24)] = filled(log_uniform(chooser, high // 4, high))

    filled(KIB)
    return figures(timed(steps))


@case
def drifting_sizes() -> Figures:
    """Four lagging streams, and a new range of sizes every 300 allocations."""
    return _drift(4, seed=1)


@case
def drifting_on_one_stream() -> Figures:
    """The same where nothing waits for another stream, so that stitching could save the most."""
    return _drift(1, seed=5)


@case
def churn_on_a_tight_card() -> Figures:
    """Forty blocks of 2 to 512 MiB are replaced at random. The card has 1.5 times their peak."""
    chooser, sizes, peak = random.Random(1), [0] * 40, 0
    live: list[torch.Tensor | None] = [None] * 40
    plan = [(chooser.randrange(40), log_uniform(chooser, 2 * MIB, 512 * MIB)) for _ in range(3000)]
    for slot, size in plan:
        sizes[slot] = size
        peak = max(peak, sum(sizes))

    def steps() -> None:
        for slot, size in plan:
            live[slot] = None
            live[slot] = filled(size)

    filled(KIB)
    leave_free(peak * 3 // 2)
    return figures(timed(steps))


@case
def beside_many_holes() -> Figures:
    """10,000 blocks of 1 MiB, beside 20,000 holes that are too small."""
    live = [block(256 * KIB) for _ in range(40_000)]
    del live[::2]
    return figures(timed(lambda: live.extend(block(MIB) for _ in range(10_000))))


@case
def swinging_phases() -> Figures:
    """2 GiB in blocks of 512 KiB, then in blocks of 64 MiB, and so on."""

    def phases(rounds: int) -> None:
        for size in [512 * KIB, 64 * MIB] * rounds:
            [filled(size) for _ in range(2 * GIB // size)]

    phases(3)
    return figures(timed(phases, 15))


@case
def backlog_then_small_kernels() -> Figures:
    """Large blocks change behind 8 ms of work. Then the host is the bottleneck for as long."""
    chooser, counter = random.Random(3), filled(KIB)
    live: list[torch.Tensor | None] = [None] * 16

    def steps() -> None:
        for _ in range(60):
            keep_busy(0.008)
            for _ in range(8):
                live[chooser.randrange(16)] = block(log_uniform(chooser, 64 * MIB, GIB))
            for _ in range(2000):
                counter.add_(1)
            torch.cuda.synchronize()

    steps()
    return figures(timed(steps))


@case
def checkpointed_training() -> Figures:
    """A transformer that recomputes each layer, on batches of changing length."""
    chooser, options = random.Random(4), {"device": "cuda", "dtype": torch.bfloat16}
    layers = nn.ModuleList(
        nn.TransformerEncoderLayer(1024, 16, 4096, 0, batch_first=True, **options)
        for _ in range(12)
    )
    head = nn.Linear(1024, 32000, **options)

    def steps() -> None:
        for _ in range(12):
            x = torch.randn(16, chooser.randint(256, 1536), 1024, requires_grad=True, **options)
            with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
                for layer in layers:
                    x = checkpoint(layer, x, use_reentrant=False)
                head(x).float().logsumexp(-1).mean().backward()
            torch.cuda.synchronize()

    steps()
    return figures(timed(steps))
