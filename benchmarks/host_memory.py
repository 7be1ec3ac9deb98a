"""Pausing and pinning on a GPU, beside torch_memory_saver and stock PyTorch."""

import argparse
import collections
import importlib
import statistics
import sys
import time
from collections.abc import Callable

import apart
import pinned_sizes
import pinned_times
import torch
from report import Report, spread
from tables import MIB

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


def pinning(report: Report) -> None:
    """The processes take many short turns, since a host's speed can change twofold in seconds."""
    figures = collections.defaultdict(list)
    with apart.start("off") as peer, apart.start("") as pooled:

        def pair(function: Callable[..., float], *arguments: str) -> list[float]:
            return [process.submit(function, *arguments).result() for process in (peer, pooled)]

        for _ in range(3):
            figures["First 4 GiB, s"].append(pair(pinned_times.first_seconds))
            for case in pinned_times.WARM:
                turns = [pair(pinned_times.warm_microseconds, case) for _ in range(12)]
                figures[case].append([min(times) for times in zip(*turns, strict=True)])
    rows = []
    for case, pairs in figures.items():
        stock, ours = map(list, zip(*pairs, strict=True))
        ratios = [mine / peers for peers, mine in pairs]
        report.expect(statistics.median(ratios) <= (0.25 if "First" in case else 1), case)
        columns = {"PyTorch": stock, "millpond": ours, "Ratio": ratios}
        rows.append({"": case} | {name: spread(values, ".2f") for name, values in columns.items()})
    report.table("Pinned tensors", rows)


def changing_sizes(report: Report) -> None:
    stock, ours = {}, {}
    with apart.start("off") as peer, apart.start("") as pooled:
        for case in pinned_sizes.CASES:
            stock[case] = peer.submit(pinned_sizes.play, case).result()
            ours[case] = pooled.submit(pinned_sizes.play, case).result()
            print(f"{case}: {stock[case]} / {ours[case]}", file=sys.stderr)
    rows = []
    for case, outcome in ours.items():
        live, both = outcome.peak_live, (stock[case], outcome)
        report.expect(outcome.peak_held <= 1.05 * live + 64 * MIB, f"held: {case}")
        is_no_larger = outcome.peak_held <= stock[case].peak_held + 32 * MIB
        report.expect(is_no_larger, f"held beside PyTorch: {case}")
        report.expect(outcome.seconds <= stock[case].seconds, f"time: {case}")
        rows.append(
            {
                "Buffers": case,
                "Peak live, MiB": f"{live / MIB:,.0f}",
                "Peak held / live": " / ".join(f"{o.peak_held / live:.2f}" for o in both),
                "Seconds": " / ".join(f"{one.seconds:.2f}" for one in both),
            }
        )
    report.table("Pinned buffers of changing size: PyTorch / millpond", rows)


PARTS = {part.__name__: part for part in (pausing, pinning, changing_sizes)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    status = 0
    for name in parts or PARTS:  # Each is printed at once, so a run that is cut short keeps it.
        PARTS[name](report := Report(torch.cuda.get_device_name()))
        status |= report.finish(name if name in ("pinning", "changing_sizes") else None)
    return status


if __name__ == "__main__":
    sys.exit(main())
