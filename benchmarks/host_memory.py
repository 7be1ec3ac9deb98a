"""Pausing, pinning and spilling on a GPU, beside torch_memory_saver and stock PyTorch."""

import argparse
import importlib
import statistics
import sys
import time
import timeit
from collections.abc import Callable

import apart
import torch
import workloads
from report import Report
from tables import LIVE

import millpond

GIB = 2**30
PAUSED = 8 * GIB


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def link_seconds() -> tuple[float, float]:
    """To copy as much to the host, and back."""
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    down = min(seconds(lambda: host.copy_(device)) for _ in range(5))
    up = min(seconds(lambda: device.copy_(host)) for _ in range(5))
    return down * PAUSED / GIB, up * PAUSED / GIB


def sleep_and_wake(module: str, keeps_copy: bool) -> list[tuple[float, float, float]]:
    """For each round: the pause's time, the resume's, and the share that the driver got back."""
    saver = importlib.import_module(module).torch_memory_saver
    saver.hook_mode = "torch"
    saver.retain_cpu_backup = keeps_copy
    with saver.region(tag="weights", enable_cpu_backup=True):
        shape = (PAUSED // 256,)
        tensors = [torch.full(shape, n, dtype=torch.uint8, device="cuda") for n in range(256)]
    rounds = []
    for _ in range(3):
        before = torch.cuda.mem_get_info()[0]
        pause = seconds(lambda: saver.pause("weights"))
        returned = (torch.cuda.mem_get_info()[0] - before) / PAUSED
        rounds.append((pause, seconds(lambda: saver.resume("weights")), returned))
    if not all((tensor == n).all() for n, tensor in enumerate(tensors)):
        raise SystemExit(f"{module} has changed the tensors")
    return rounds


def pausing(report: Report) -> None:
    down, up = apart.call("off", link_seconds)
    results = {
        (module, keeps_copy): apart.call(settings, sleep_and_wake, module, keeps_copy)
        for keeps_copy in (False, True)
        for module, settings in (("torch_memory_saver", "off"), ("millpond.memory_saver", ""))
    }
    # Each as it comes: `millpond.pause` keeps the copy's host memory, and the peer does not.
    peer, ours = results["torch_memory_saver", False], results["millpond.memory_saver", True]
    pauses, resumes, returned = zip(*ours, strict=True)
    report.expect(5 * pauses[0] <= peer[0][0], "the first pause")
    report.expect(0.85 * max(pauses[1:]) <= down, "later pauses")
    report.expect(0.85 * max(resumes) <= up, "resumes")
    report.expect(min(returned) >= 0.99, "the bytes returned")
    rows = [{"": "The link", "Pauses, s": f"{down:.2f}", "Resumes, s": f"{up:.2f}"}]
    for (module, keeps_copy), rounds in results.items():
        name = f"{module}, keeping its host memory" if keeps_copy else module
        columns = (", ".join(f"{one:.2f}" for one in row) for row in zip(*rounds, strict=True))
        heads = "Pauses, s", "Resumes, s", "Returned"
        rows.append({"": name, **dict(zip(heads, columns, strict=True))})
    report.table("8 GiB in 256 tensors, three times", rows)


def pin() -> tuple[float, float]:
    millpond.install()

    def once() -> object:
        return torch.empty(4 * GIB, dtype=torch.uint8, pin_memory=True)

    return seconds(once), min(timeit.repeat(once, number=1000, repeat=15)) / 1000


def pinning(report: Report) -> None:
    pairs = [(apart.call("off", pin), apart.call("", pin)) for _ in range(3)]
    results = {
        name: [statistics.median(times) for times in zip(*runs, strict=True)]
        for name, runs in zip(("PyTorch", "millpond"), zip(*pairs, strict=True), strict=True)
    }
    stock, ours = results.values()
    report.expect(4 * ours[0] <= stock[0], "a first pinned buffer")
    report.expect(ours[1] <= stock[1], "a warm pinned buffer")
    rows = [
        {"": name, "First, s": f"{first:.2f}", "Warm, us": f"{warm * 1e6:.2f}"}
        for name, (first, warm) in results.items()
    ]
    report.table("A pinned tensor of 4 GiB", rows)


def train(rooms: list[float | None]) -> list[tuple[float, float]]:
    """After a first call, the time and the checksum under each limit in turn."""
    millpond.install()
    workloads.gpt2_varlen()
    results = []
    for room in rooms:
        millpond.set_limit(room and int(room), "cuda:0")
        start = time.perf_counter()
        checksum = workloads.gpt2_varlen()
        results.append((time.perf_counter() - start, checksum))
    return results


def spilling(report: Report) -> None:
    ((stock, checksum),) = apart.call("off", train, [None])
    before, spilled, after = apart.call(
        "spill=8GiB", train, [None, 0.9 * LIVE["gpt2_varlen"], None]
    )
    report.expect(abs(spilled[1] - checksum) <= 1e-3 * abs(checksum), "the checksum with spilling")
    report.expect(spilled[0] <= 2 * stock, "the time with spilling")
    report.expect(after[0] <= 1.02 * before[0], "the time after spilling")
    times = {
        "PyTorch": stock,
        "With room": before[0],
        "In 0.9 x live": spilled[0],
        "With room again": after[0],
    }
    report.table("gpt2_varlen, s", [{name: f"{one:.2f}" for name, one in times.items()}])


PARTS = {part.__name__: part for part in (pausing, pinning, spilling)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    status = 0
    for name in parts or PARTS:  # Each is printed at once, so a run that is cut short keeps it.
        PARTS[name](report := Report(torch.cuda.get_device_name()))
        status |= report.finish(None)
    return status


if __name__ == "__main__":
    sys.exit(main())
