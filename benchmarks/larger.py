"""Unchanged jobs on a card that is too small, beside the offloaders that users have today.

A limit stands in for the card. The peers need accelerate, torchao and diffusers. Each job's result
is a file, and finished ones are skipped.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import apart
from report import Report

GIB = 2**30
OVERSIZED = "oversized"
WITH_ROOM = "with_room"
OVER_HALF = "over_half"
STEPS = 5
JUDGED_STEP = 4
TOLERANCE = 2e-3
"""For the kernels that add in no fixed order."""


def prepare(is_pooled: bool) -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Imports must not start CUDA before a fork.
    if is_pooled:
        importlib.import_module("millpond").install()
    else:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    sys.modules["torchao"] = None  # Its import starts CUDA, and the others would import it.
    importlib.import_module("larger_jobs")
    del sys.modules["torchao"]
    gc.freeze()  # Else a collection in a fork would copy the pages of all that was imported.


def in_a_fork(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(function, *arguments).result()


def run_steps(
    step: Callable[[], Any], count: int, after_each: Callable[[], Any] = dict
) -> list[dict[str, Any]]:
    import torch

    steps = []
    for _ in range(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = float(step())
        torch.cuda.synchronize()
        steps.append({"seconds": time.perf_counter() - start, "result": result, **after_each()})
    return steps


def link_rate() -> float:
    import torch

    host, device = (
        torch.empty(GIB // 4, dtype=torch.uint8, pin_memory=True),
        torch.empty(GIB // 4, dtype=torch.uint8, device="cuda"),
    )
    return host.nbytes / min(
        one["seconds"] for one in run_steps(lambda: device.copy_(host).numel(), 5)
    )


def on_the_pool(name: str, limit: int | None) -> dict[str, Any]:
    import torch
    from larger_jobs import JOBS

    import millpond

    def figures() -> dict[str, float]:
        return millpond._native.spill_stats(0) | {
            "on_host": millpond._native.stats(0)["spilled_bytes"]
        }

    millpond.set_limit(limit)
    torch.manual_seed(0)
    steps = run_steps(JOBS[name].build(None), STEPS, figures)
    measured = {"steps": steps, "live": millpond.stats().peak_live_bytes}
    if limit is None:
        return measured | {"link": link_rate(), "machine": torch.cuda.get_device_name()}
    return measured


def with_the_peer(name: str, limit: int, lacking: int) -> dict[str, float]:
    """Its best step after the first. If it does not fit the card, it gets what it needs."""
    import torch
    from larger_jobs import JOBS

    torch.manual_seed(0)
    step = JOBS[name].build(lacking)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds = min(one["seconds"] for one in run_steps(step, 3)[1:])
    return {"seconds": seconds, "needs": max(torch.cuda.max_memory_allocated() / limit, 1)}


def around_an_oversized_batch() -> dict[str, Any]:
    """Steps that fit, one with sequences twice as long that does not, and more that fit."""
    from larger_jobs import varying_lengths

    import millpond

    step = varying_lengths()

    def seconds(length: int, count: int) -> list[float]:
        return [one["seconds"] for one in run_steps(lambda: step(length), count)]

    before = seconds(1024, 20)[4:]
    millpond.set_limit(int(1.1 * millpond.stats().peak_live_bytes))
    measured = {"before": before, "oversized": seconds(2048, 1), "after": seconds(1024, 40)}
    return measured | {"lacking": millpond._native.spill_stats(0)["peak_spilled_bytes"]}


def with_room_in_turns() -> dict[str, list[float]]:
    """Short turns with and without the setting, so that both meet the same noise."""
    from jobs import set_spill_limit
    from larger_jobs import short_answer

    step, seconds = short_answer(), {"without": [], "with": []}
    run_steps(step, 3)
    for turn in range(80):
        for side in list(seconds)[:: (-1) ** turn]:
            set_spill_limit(60 * GIB if side == "with" else 0)
            seconds[side].append(run_steps(step, 1)[0]["seconds"])
    return seconds


def over_half_of_the_card() -> dict[str, dict[str, list[float]]]:
    """Each growth has the pool read launches for a while. A step of each job has about 4,000."""
    import torch
    from larger_jobs import lookups, short_answer

    def take(share: float) -> torch.Tensor:
        size = int(share * torch.cuda.mem_get_info()[0])
        return torch.empty(size // 2048, 512, device="cuda")

    kept = [take(0.55)]
    steps = {"Decoding beside it": short_answer(), "Lookups in it": lookups(kept[0], False)}
    steps["Lookups, and writes all over it"] = lookups(kept[0], True)
    seconds = {name: {"first": [], "next": [], "later": []} for name in steps}
    for step in steps.values():
        run_steps(step, 3)
    for name, step in list(steps.items()) * 3:
        kept.append(take(0.35))
        times = [one["seconds"] for one in run_steps(step, 16)]
        seconds[name]["first"] += times[:1]
        seconds[name]["next"] += times[1:8]
        seconds[name]["later"] += times[-8:]
    return seconds


SPECIAL = {
    OVERSIZED: around_an_oversized_batch,
    WITH_ROOM: with_room_in_turns,
    OVER_HALF: over_half_of_the_card,
}


def describe_job(name: str) -> dict[str, Any]:
    from larger_jobs import JOBS

    return {key: value for key, value in vars(JOBS[name]).items() if key != "build"}


def job_names() -> list[str]:
    return list(importlib.import_module("larger_jobs").JOBS)


def measure(names: list[str], has_peers: bool, results: Path) -> None:
    with apart.start("spill=60GiB") as pooled, apart.start("off") as stock:
        ready = [pooled.submit(prepare, True)]
        if has_peers:
            ready.append(stock.submit(prepare, False))
        for process in ready:
            process.result()
        for name in names or [*pooled.submit(job_names).result(), *SPECIAL]:
            file = results / f"{name}.json"
            job = json.loads(file.read_text()) if file.exists() else None
            if name in SPECIAL:
                job = job or pooled.submit(in_a_fork, SPECIAL[name]).result()
            elif job is None:
                job = pooled.submit(describe_job, name).result()
                job["roomy"] = pooled.submit(in_a_fork, on_the_pool, name, None).result()
                limit = int(job["share"] * job["roomy"]["live"])
                job["small"] = pooled.submit(in_a_fork, on_the_pool, name, limit).result()
            file.write_text(json.dumps(job, indent=1))
            if has_peers and job.get("peer") and "peers" not in job:
                limit = int(job["share"] * job["roomy"]["live"])
                lacking = job["roomy"]["live"] - limit
                job["peers"] = stock.submit(in_a_fork, with_the_peer, name, limit, lacking).result()
                file.write_text(json.dumps(job, indent=1))
            print(f"{name}: done", flush=True)


def add_oversized(report: Report, steps: dict[str, Any]) -> None:
    before, later = median(steps["before"]), median(steps["after"][len(steps["after"]) // 2 :])
    report.expect(steps["lacking"] > 0 and later <= 1.02 * before, "after an oversized batch")
    row = {
        "Lacking, GiB": f"{steps['lacking'] / GIB:.1f}",
        "Before": f"{before * 1e3:.1f}",
        "The batch": f"{steps['oversized'][0] * 1e3:.0f}",
        "The next ten": ", ".join(f"{one * 1e3:.0f}" for one in steps["after"][:10]),
        "From the 21st": f"{later * 1e3:.1f}",
        "That / before": f"{later / before:.3f}",
    }
    report.table("A step around one oversized batch, ms", [row])


def add_with_room(report: Report, seconds: dict[str, list[float]]) -> None:
    ratios = [one / base for one, base in zip(seconds["with"], seconds["without"], strict=True)]
    first, middle, third = quantiles(ratios)
    report.expect(middle <= 1.01, "with room")
    row = {side.capitalize(): f"{median(times) * 1e3:.1f}" for side, times in seconds.items()}
    row |= {"Turns": str(len(ratios)), "Median ratio": f"{middle:.3f}"}
    row["The middle half of the ratios"] = f"{first:.3f} to {third:.3f}"
    report.table("Decoding on a card with room, without `spill` and with it, ms", [row])


def add_over_half(report: Report, seconds: dict[str, dict[str, list[float]]]) -> None:
    rows = []
    for name, times in seconds.items():
        first, following, later = (median(times[part]) for part in ("first", "next", "later"))
        report.expect(following <= 1.1 * later, f"{name}: after a growth")
        rows.append(
            {
                "Job": name,
                "Step 1": f"{first * 1e3:.1f}",
                "Steps 2 to 8": f"{following * 1e3:.1f}",
                "Steps 9 to 16": f"{later * 1e3:.1f}",
                "2 to 8 / 9 to 16": f"{following / later:.2f}",
            }
        )
    report.table("A step after a large growth past half of the card, ms", rows)


def tables(jobs: dict[str, dict[str, Any]]) -> Report:
    oversized, in_turns, over_half = (jobs.pop(name, None) for name in SPECIAL)
    report = Report("; ".join(sorted({job["roomy"]["machine"] for job in jobs.values()})))
    rows, peers = [], []
    for name, job in jobs.items():
        roomy, steps = job["roomy"], job["small"]["steps"]
        with_room = min(step["seconds"] for step in roomy["steps"][JUDGED_STEP - 1 :])
        seconds = steps[JUDGED_STEP - 1]["seconds"]
        lacking = (1 - job["share"]) * roomy["live"]
        link = lacking / roomy["link"]
        allowed = job["slowdown"] * with_room + job["passes"] * link
        host = max(step["on_host"] + step["spare_bytes"] for step in steps)
        difference = max(
            abs(ours["result"] / theirs["result"] - 1)
            for ours, theirs in zip(steps, roomy["steps"], strict=True)
        )
        report.expect(seconds <= allowed, f"{name}: time")
        report.expect(host <= 1.25 * lacking + 2 * GIB, f"{name}: host memory")
        report.expect(difference <= TOLERANCE, f"{name}: results")
        rows.append(
            {
                "Job": name,
                "Live, GiB": f"{roomy['live'] / GIB:.1f}",
                "Card / live": f"{job['share']:.2f}",
                "With room, s": f"{with_room:.3f}",
                "Steps 1 to 5, s": ", ".join(f"{step['seconds']:.3f}" for step in steps),
                "Step 4 / with room": f"{seconds / with_room:.2f}",
                "Target": f"{allowed / with_room:.2f}",
                "Lacking, on the host, GiB": f"{lacking / GIB:.1f}, {host / GIB:.1f}",
                "Results differ by": f"{difference:.0e}" if difference else "0",
            }
        )
        if peer := job.get("peers"):
            report.expect(peer["needs"] > 1 or seconds < peer["seconds"], f"{name}: its peer")
            peers.append(
                {
                    "Job": name,
                    "Peer": job["peer"],
                    "It needs / the card": f"{peer['needs']:.2f}",
                    "The peer, s": f"{peer['seconds']:.3f}",
                    "millpond, s": f"{seconds:.3f}",
                    "Peer / millpond": f"{peer['seconds'] / seconds:.2f}",
                    "The link's floor, s": f"{link:.3f}",
                }
            )
    report.table("A step on a card that is too small", rows)
    report.table("The same card with an offloader", peers)
    if oversized:
        add_oversized(report, oversized)
    if in_turns:
        add_with_room(report, in_turns)
    if over_half:
        add_over_half(report, over_half)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "build/larger")
    parser.add_argument("--quick", action="store_true", help="without the peers")
    parser.add_argument("--tables", action="store_true", help="only write them, from the results")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    if not options.tables:
        measure(options.jobs, not options.quick, options.results)
    jobs = {
        file.stem: json.loads(file.read_text()) for file in sorted(options.results.glob("*.json"))
    }
    return tables(jobs).finish(None if options.jobs or options.quick else "larger than the card")


if __name__ == "__main__":
    sys.exit(main())
