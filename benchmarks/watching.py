"""What `run --leaks` finds and costs, what scraping costs, and a job whose garbage fills a GPU."""

import contextlib
import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import apart
from report import Report, spread

import millpond
from millpond import _native

JOBS = Path(__file__).with_name("watched_jobs.py")
MILLPOND = [sys.executable, "-m", "millpond"]
# Equal processes differ by a percent or two, so each side has several. Steps vary far more, but
# least between short turns on the same cores.
PROCESSES, ROUNDS, STEPS, CORES = 4, 24, 2, 2
SCRAPES_PER_SECOND = 10


@functools.cache
def job() -> Any:
    millpond.install()
    import watched_jobs

    made = watched_jobs.Lora()
    made.train(4)
    return made


def keep_to(cores: list[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def step_ms() -> float:
    job().train(1)  # Another process has had the GPU and the caches.
    return 1e3 * float(job().train(STEPS))


def run(name: str, *launcher: str) -> subprocess.CompletedProcess[str]:
    command = [*launcher, sys.executable, str(JOBS), name]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def findings(result: subprocess.CompletedProcess[str]) -> list[str]:
    return re.findall(r"(?m)^ +[\d.]+ \w+/(?:s|min|h)  (.*)", result.stderr)


def outcomes(report: Report) -> None:
    watched = *MILLPOND, "run", "--leaks"
    commands = [("leaking_lora", *watched), ("lora", *watched)]
    commands += [("cycles", "env", "MILLPOND=off"), ("cycles", *MILLPOND, "run")]
    with ThreadPoolExecutor(len(commands)) as threads:
        leaking, sound, stock, pooled = threads.map(lambda words: run(*words), commands)
    for result in (leaking, sound, pooled):
        report.expect(result.returncode == 0, f"{result.args} finishes: {result.stderr[-1000:]}")
    line = 1 + JOBS.read_text().partition("# The leak's line.")[0].count("\n")
    is_named = [f"({JOBS.name}:{line})" in finding for finding in findings(leaking)] == [True]
    report.expect(is_named, "the leak is named by its line, and nothing else is")
    report.expect("keep growing on" in sound.stderr and not findings(sound), "no false finding")
    report.expect("OutOfMemoryError" in stock.stderr, "the garbage is too much for stock")
    rows = {
        "LoRA that keeps each step's loss tensor, with `--leaks`": "; ".join(findings(leaking)),
        "The same, keeping a number": "; ".join(findings(sound)) or "No finding",
        "1 GiB of garbage a step, under 3.5 GiB: PyTorch": stock.stdout.strip() or "failed",
        "The same: millpond": pooled.stdout.strip() or "failed",
    }
    report.table("Outcomes", [{"Job": name, "Outcome": text} for name, text in rows.items()])


@contextlib.contextmanager
def metrics_server() -> Iterator[str]:
    with subprocess.Popen([*MILLPOND, "metrics", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split()[-1].decode()
        finally:
            server.terminate()


@contextlib.contextmanager
def scraping(url: str, pages: list[str]) -> Iterator[None]:
    is_over = threading.Event()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        # By the clock, so that a short turn gets its share.
        while not is_over.wait(-time.monotonic() % (1 / SCRAPES_PER_SECOND)):
            with direct.open(url, timeout=30) as page:
                pages.append(page.read().decode())

    with ThreadPoolExecutor(1) as thread:
        scrapes = thread.submit(scrape)
        try:
            yield
        finally:
            is_over.set()
        scrapes.result()


def costs(report: Report, pairs: list[tuple[ProcessPoolExecutor, ProcessPoolExecutor]]) -> None:
    """The sides take turns, and each is set beside the plain turn of its own round."""
    times: dict[str, list[float]] = {"plain": [], "leaks": [], "scraped": []}
    pages: list[str] = []
    cores = sorted(os.sched_getaffinity(0))[-CORES:]
    for process in itertools.chain(*pairs):
        process.submit(keep_to, cores).result()
    with metrics_server() as url:
        for turn, (plain, watched) in itertools.product(range(ROUNDS), pairs):
            for name in ["leaks", "plain", "scraped"][:: (-1) ** turn]:
                with scraping(url, pages) if name == "scraped" else contextlib.nullcontext():
                    process = watched if name == "leaks" else plain
                    times[name].append(process.submit(step_ms).result())
    cost = {
        name: statistics.median(one / base for one, base in zip(own, times["plain"], strict=True))
        for name, own in times.items()
    }
    pid = pairs[0][0].submit(os.getpid).result()
    report.expect(len(pages) >= len(times["scraped"]), "there is a scrape for each turn")
    report.expect(all(f'pid="{pid}"' in page for page in pages), "each scrape has the job")
    report.expect(cost["leaks"] <= 1.03, "--leaks costs at most 3%")
    report.expect(cost["scraped"] <= 1.02, "ten scrapes a second cost at most 2%")
    titles = {"plain": "Not at all", "leaks": "`--leaks`", "scraped": "Ten scrapes a second"}
    rows = [
        {"Watched": title, "Step, ms": spread(times[name], ".1f"), "Ratio": f"{cost[name]:.3f}"}
        for name, title in titles.items()
    ]
    report.table("A LoRA step that waits for Python", rows)


def main() -> int:
    report = Report(_native.device_info(0)[0])
    with contextlib.ExitStack() as stack:
        plain, watched = (
            [stack.enter_context(apart.start(settings)) for _ in range(PROCESSES)]
            for settings in ("", "leaks")
        )
        warm_ups = [process.submit(step_ms) for process in plain + watched]
        outcomes(report)
        for warm_up in warm_ups:
            warm_up.result()
        costs(report, list(zip(plain, watched, strict=True)))
    return report.finish("watching")


if __name__ == "__main__":
    sys.exit(main())
