"""Runs whole random programs on the simulated driver, and sets their memory beside a stock model.

A run of 100,000 or more rewrites its table in docs/benchmarks.md.
"""

import argparse
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from report import Report
from without_gpu import MIB, built

WHOLE_RUN = 100_000
BATCH = 250
PROGRAMS_PER_SPILLING_ONE = 5


def lines_of(program: Path, count: int, *kind: str) -> list[str]:
    def batch(first: int) -> str:
        last = min(first + BATCH - 1, count)
        return subprocess.check_output([program, str(first), str(last), *kind], text=True)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return "".join(threads.map(batch, range(1, count + 1, BATCH))).splitlines()


def add_spilling(report: Report, program: Path, count: int) -> None:
    lines = [line.split(" ", 2) for line in lines_of(program, count, "spilling")]
    faults = [f"spilling seed {seed}: {text}" for kind, seed, text in lines if kind == "fault"]
    for fault in faults:
        report.expect(False, fault)
    traffic = [text.split() for kind, _, text in lines if kind == "traffic"]
    row = {"Programs": count, "Faults": len(faults)}
    row["That moved live pages"] = sum(moved != "0" for moved, _ in traffic)
    row["That fetched operands ahead"] = sum(ahead != "0" for _, ahead in traffic)
    report.table("Programs that spill", [{name: f"{value:,}" for name, value in row.items()}])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=WHOLE_RUN)
    count = parser.parse_args().count
    report = Report("two simulated GPUs")
    peaks = []
    program = built("against_stock") / "against_stock"
    for line in lines_of(program, count):
        kind, seed, details = line.split(" ", 2)
        report.expect(kind != "fault", f"seed {seed}: {details}")
        if kind == "held":
            peaks.append((seed, *map(int, details.split())))
    faults = len(report.misses)
    for seed, held, model in peaks:
        report.expect(held <= 1.25 * model + 64 * MIB, f"seed {seed}: held")
    totals = {"Programs": count, "Faults": faults, "Peaks compared": len(peaks)}
    totals["Above 1.25 x + 64 MiB"] = len(report.misses) - faults
    report.table("Random programs", [{name: f"{value:,}" for name, value in totals.items()}])

    ratios = [held / model for _, held, model in peaks]
    report.expect(statistics.median(ratios) <= 1, "the median held")
    cuts = statistics.quantiles(ratios, n=1000, method="inclusive")
    row = {"Least": min(ratios), "10%": cuts[99], "Median": cuts[499], "90%": cuts[899]}
    row |= {"99%": cuts[989], "99.9%": cuts[998], "Most": max(ratios)}
    row["Most, less 64 MiB"] = max((held - 64 * MIB) / model for _, held, model in peaks)
    report.table("Peak held / the model's", [{name: f"{ratio:.2f}" for name, ratio in row.items()}])
    add_spilling(report, program, count // PROGRAMS_PER_SPILLING_ONE)
    return report.finish("random programs" if count >= WHOLE_RUN else None)


if __name__ == "__main__":
    sys.exit(main())
