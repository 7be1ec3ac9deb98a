"""A steady stream of 4 MiB tensors from one process to another."""

import time
from typing import Any

import torch
import torch.multiprocessing

import millpond

ELEMENTS = 2**20
WARM, TIMED, ROUNDS = 200, 500, 3


def produce(queue: Any, done: Any, is_ours: bool, route: str) -> None:
    if is_ours:
        millpond.install()
    for value in range(WARM + ROUNDS * TIMED):
        tensor = torch.full((ELEMENTS,), float(value), device="cuda")
        queue.put(millpond.share(tensor) if route == "share" else tensor)
    done.wait()


def microseconds_per_tensor(is_ours: bool, route: str) -> float:
    spawn = torch.multiprocessing.get_context("spawn")
    queue, done = spawn.Queue(maxsize=8), spawn.Event()
    producer = spawn.Process(target=produce, args=(queue, done, is_ours, route))
    producer.start()
    total, times = torch.zeros((), dtype=torch.float64, device="cuda"), []
    for count in (WARM, *[TIMED] * ROUNDS):
        start = time.perf_counter()
        for _ in range(count):
            item = queue.get()
            total += (millpond.convert(item.open(), "torch") if route == "share" else item).max()
            del item
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count * 1e6)
    done.set()
    producer.join()
    if is_ours and producer.exitcode != 0:
        raise SystemExit(f"the sender exited with {producer.exitcode}")
    if total.item() != sum(range(WARM + ROUNDS * TIMED)):
        raise SystemExit("a tensor arrived with the wrong values")
    return sorted(times[1:])[ROUNDS // 2]
