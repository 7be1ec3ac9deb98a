"""The benchmarks that need no GPU. A whole run rewrites their tables in docs/benchmarks.md.

The part `rules` has a section of its own there, which any run of it rewrites.
"""

import argparse
import functools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import ablation
import churn
import spill_rules
from report import Report, spread
from scaling import add_table, step_times

import millpond
from millpond import _native
from millpond.cli.replay import replay
from millpond.traces.source import Trace

HERE = Path(__file__).parent
MIB = 2**20


def traces(report: Report, options: argparse.Namespace) -> None:
    rows = []
    for path in [*sorted((HERE / "traces").iterdir()), *options.trace]:
        result, name = replay(Trace(path)), re.sub(r"\.csv.*", "", path.name)
        live, held, pages = result.values()
        report.expect(held <= 1.02 * live + 32 * MIB, f"{name}: held")
        report.expect(pages <= 2500, f"{name}: pages mapped")
        rows.append(
            {
                "Trace": name,
                "Peak live, GiB": f"{live / 2**30:.2f}",
                "Held / live": f"{held / live:.3f}",
                "Pages mapped": f"{pages:,}",
            }
        )
    report.table("Replayed traces", rows)


def built(target: str) -> Path:
    """The folder that has this target of the tests."""
    build = HERE.parent / "build/ablation"
    subprocess.run(["cmake", "-S", HERE.parent, "-B", build, "-DMILLPOND_TESTS=ON"], check=True)
    jobs = f"-j{os.cpu_count()}"
    subprocess.run(["cmake", "--build", build, jobs, "--target", target], check=True)
    return build / "tests"


def rules(report: Report, options: argparse.Namespace) -> None:
    program = built("ablation") / "ablation"
    ablation.add_tables(report, program, sorted((HERE / "traces").iterdir()))


def spilling(report: Report, options: argparse.Namespace) -> None:
    spill_rules.add_table(report, built("larger") / "larger")


def scaling(report: Report, options: argparse.Namespace) -> None:
    package, library = millpond.cmake_prefix(), options.scratch / "scaling.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC"]
    flags = [f"-I{package}/include", f"-L{package}/lib", "-lmillpond"]
    subprocess.run([*compiler, HERE / "scaling.cpp", "-o", library, *flags], check=True)
    rounds = [step_times(str(library), _native.DRY, 16 * MIB) for _ in range(5)]
    add_table(report, "One allocate and free through the C ABI, on the dry device, ns", rounds)


def holes(report: Report, options: argparse.Namespace) -> None:
    def misfit(holes: int) -> float:
        """Every request is kept, so that none leaves a hole for the next."""
        _native.reset_dry()
        request = functools.partial(_native.allocate, _native.DRY)
        blocks = [request(2 * MIB, _native.LEGACY, "holes") for _ in range(2 * holes)]
        for block in blocks[::2]:
            _native.free(block)
        times = timeit.repeat(lambda: request(16 * MIB, _native.LEGACY, "holes"), number=500)
        return min(times) / 500 * 1e9

    pairs = [(misfit(2000), misfit(200_000)) for _ in range(5)]
    ratios = [many / few for few, many in pairs]
    report.expect(statistics.median(ratios) <= 3, "a request beside many holes")
    few, many = (spread(list(times), ",.0f") for times in zip(*pairs, strict=True))
    row = {"2,000 holes": few, "200,000 holes": many, "Ratio": spread(ratios, ".1f")}
    report.table("A request that fits no hole, from Python on the dry device, ns", [row])


def recording(report: Report, options: argparse.Namespace) -> None:
    def pair() -> float:
        def call() -> None:
            _native.free(_native.allocate(_native.HOST, 4096, _native.LEGACY, "torch"))

        return min(timeit.repeat(call, number=20_000, repeat=15)) / 20_000 * 1e9

    off = pair()
    row = {}
    for label, stacks in (("Without stacks", False), ("With stacks", True)):
        with millpond.record(options.scratch / "recording.csv", stacks):
            row[label] = f"{pair() - off:,.0f}"
    report.table("What recording adds to one allocate and free, ns", [row])


def long_traces(report: Report, options: argparse.Namespace) -> None:
    def operations(n: int) -> str:
        freed = f"free,{n - 1000},,\n" if n >= 1000 else ""
        return f"alloc,{n},{1 << n * n % 23},{n % 4}\n{freed}"

    def lifetime(n: int) -> str:
        return f"{n},{n},{n + 1000},{1 << n * n % 23}\n"

    def measure(header: str, rows_of: Callable[[int], str], blocks: int) -> tuple[float, float]:
        with (path := options.scratch / "long.csv").open("w") as file:
            file.write(f"{header}\n")
            file.writelines(map(rows_of, range(blocks)))
        start = time.monotonic()
        command = [sys.executable, "-m", "millpond", "replay", path]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status != 0:
            raise SystemExit("the replay failed")
        return time.monotonic() - start, usage.ru_maxrss / 1024

    rows = []
    for header, rows_of, blocks in (
        ("op,id,bytes,stream", operations, 5_000_000),
        ("id,lower,upper,size", lifetime, 10_000_000),
    ):
        short, _ = measure(header, rows_of, blocks // 10)
        long, resident = measure(header, rows_of, blocks)
        report.expect(long <= 12 * short and resident < 1024, f"10 million rows of {header}")
        rows.append(
            {
                "Columns": f"`{header}`",
                "1 million rows, s": f"{short:.1f}",
                "10 million rows, s": f"{long:.1f}",
                "Peak resident, MiB": f"{resident:.0f}",
            }
        )
    report.table("`millpond replay` of long traces", rows)


def changing_sizes(report: Report, options: argparse.Namespace) -> None:
    samples = churn.samples(60 * options.minutes, 10)
    for measure in samples[0].keys() - {"allocations / s"}:
        values = [sample[measure] for sample in samples]
        report.expect(max(values[5:]) <= 1.25 * max(values[:5]), f"{measure} stays bounded")
    rows = [
        {"Tenth": str(number)}
        | {key: f"{value:,.{2 if value < 10 else 0}f}" for key, value in sample.items()}
        for number, sample in enumerate(samples, 1)
    ]
    report.table(f"{options.minutes:g} minutes of ever-changing sizes", rows[::3])


PARTS = {
    part.__name__: part
    for part in (changing_sizes, long_traces, traces, spilling, rules, recording, scaling, holes)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--trace", type=Path, action="append", default=[], help="one more trace")
    parser.add_argument("--minutes", type=float, default=10, help="of changing_sizes")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    report = Report(f"{os.cpu_count()} cores of {processor or os.uname().machine}, with no GPU")
    names, status = options.parts or list(PARTS), 0
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        for name in names:
            if name == "rules":
                rules(own := Report("the dry device, with a simulated clock"), options)
                status = own.finish("rules")
            elif name == "spilling":
                spilling(own := Report("the simulated driver"), options)
                own.finish("spill rules")
            else:
                PARTS[name](report, options)
    if names == ["rules"]:
        return status
    return report.finish(None if options.parts else "without a GPU") or status


if __name__ == "__main__":
    sys.exit(main())
