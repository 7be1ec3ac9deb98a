"""Unchanged jobs on a card that is too small, beside the offloaders that users have today.

A limit stands in for the card. The peers need accelerate, torchao and diffusers.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import apart
from report import Report

GIB = 2**30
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
    return measured | {"report": millpond.memory.reports.describe(0)}


def with_the_peer(name: str, limit: int, lacking: int) -> float | None:
    """The seconds of its best step after the first. None if it does not fit."""
    import torch
    from larger_jobs import JOBS

    torch.manual_seed(0)
    step = JOBS[name].build(lacking)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        return min(one["seconds"] for one in run_steps(step, 3)[1:])
    except torch.OutOfMemoryError:
        return None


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
        for name in names or pooled.submit(job_names).result():
            job = pooled.submit(describe_job, name).result()
            roomy = pooled.submit(in_a_fork, on_the_pool, name, None).result()
            limit = int(job["share"] * roomy["live"])
            job |= {
                "roomy": roomy,
                "small": pooled.submit(in_a_fork, on_the_pool, name, limit).result(),
            }
            (results / f"{name}.json").write_text(json.dumps(job, indent=1))
            if has_peers and job["peer"]:
                lacking = roomy["live"] - limit
                job["peers_seconds"] = stock.submit(
                    in_a_fork, with_the_peer, name, limit, lacking
                ).result()
                (results / f"{name}.json").write_text(json.dumps(job, indent=1))
            print(name, *(f"{step['seconds']:.3f}" for step in job["small"]["steps"]), flush=True)


def tables(jobs: dict[str, dict[str, Any]]) -> Report:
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
        if "peers_seconds" in job:
            theirs = job["peers_seconds"]
            report.expect(theirs is None or seconds < theirs, f"{name}: beside its peer")
            peers.append(
                {
                    "Job": name,
                    "Peer": job["peer"],
                    "The peer, s": "does not fit" if theirs is None else f"{theirs:.3f}",
                    "millpond, s": f"{seconds:.3f}",
                    "Peer / millpond": "" if theirs is None else f"{theirs / seconds:.2f}",
                    "The link's floor, s": f"{link:.3f}",
                }
            )
    report.table("A step on a card that is too small", rows)
    report.table("The same card with an offloader", peers)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/larger")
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
