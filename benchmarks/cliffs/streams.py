"""Streams that must run side by side, while the host is far ahead of them."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import torch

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
    log_uniform,
    timed,
)


@case
def overlap() -> Figures:
    """Four independent streams, each with a large temporary and 200 short kernels."""
    streams = [torch.cuda.Stream() for _ in range(4)]

    def rounds(count: int) -> None:
        for stream in streams * count:
            with torch.cuda.stream(stream):
                scratch = block(512 * MIB)
                for _ in range(200):
                    block(KIB)
                    keep_busy(1e-4)
                del scratch

    rounds(2)
    return figures(timed(rounds, 10) / 10)


@case
def urgent_stream() -> Figures:
    """A short request at high priority, beside 50 ms of background work."""
    slow, urgent, times = torch.cuda.Stream(), torch.cuda.Stream(priority=-1), []
    for _ in range(16):
        with torch.cuda.stream(slow):
            scratch = block(GIB)
            keep_busy(0.05)
            del scratch
        start = time.perf_counter()
        with torch.cuda.stream(urgent):
            x = block(GIB).zero_()[:KIB].clone()
            for _ in range(200):
                x = x + 1
            keep_busy(0.002)
        urgent.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
        torch.cuda.synchronize()
    return figures(statistics.median(times[3:]))


@case
def producer_and_consumer() -> Figures:
    """One stream fills batches of changing size, and a slower one reads them."""
    chooser, consumer = random.Random(2), torch.cuda.Stream()

    def batches() -> None:
        for number in range(400):
            batch = filled(log_uniform(chooser, 4 * MIB, 256 * MIB))
            consumer.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(consumer):
                batch.max()
                keep_busy(5e-4)
            batch.record_stream(consumer)
            if number % 20 == 19:
                consumer.synchronize()

    batches()
    return figures(timed(batches))


@case
def serving_threads() -> Figures:
    """Eight threads answer requests of changing size, each on its own stream."""

    def serve(seed: int) -> None:
        chooser = random.Random(seed)
        with torch.cuda.stream(streams[seed % 8]):
            for _ in range(150):
                x = filled(log_uniform(chooser, MIB, 256 * MIB))
                ((x + 1) * x).max().item()

    streams = [torch.cuda.Stream() for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(serve, range(8)))
        return figures(timed(lambda: list(threads.map(serve, range(8, 16)))))
