"""The benchmark's tables, and its targets. `tables.py FOLDER SECTION` writes those of results."""

import json
import math
import sys
from pathlib import Path
from statistics import median
from typing import Any

import scaling
from cliffs import CASES
from report import Report, spread
from workloads import BITWISE_REPEATABLE, WORKLOADS

MIB = 2**20
# Peak live bytes of one call under the stock allocators, as in traces/.
LIVE = {
    "gpt2_varlen": 13_000_638_360,
    "decode_growing_cache": 2_181_948_724,
    "prefetch_streams": 3_960_942_020,
    "pipeline_streams": 13_765_353_800,
    "many_streams": 1_828_831_232,
    "fft_then_train": 13_246_687_564,
}
# With no waits added, streams that overlap need more than is live, and the more the further the
# host runs ahead. Each job must keep within this ratio, and match its peer too.
OVERLAPPING_RATIO = 1.05
OVERLAPPING = {"prefetch_streams": "PyTorch", "pipeline_streams": "expandable"}
ATOMICS_TOLERANCE = 1e-3
SPEEDUPS = {
    "1 live block": 5,
    "2,000 live blocks": 5,
    "4 KiB with `record_stream`": 5,
    "A named stream": 5,
    "8 threads, own streams, 250 live each": 60,
    "8 threads, named streams, 250 live each": 20,
}
RMM_POOL_NS = 373
# Each call, the stock call that it stands for, and the most of that call's time it may take.
CALLS = {
    "millpond.convert(tensor, 'cupy')": ("cupy.from_dlpack(tensor)", 1 / 3),
    "millpond.convert(array, 'torch')": ("torch.from_dlpack(array)", 1),
    "cupy.empty(1024)": ("cupy.empty(1024)", 1),
}

# Each allocator's results, in the order of their pairs.
Runs = dict[str, list[Any]]


class Tables(Report):
    def __init__(self, results: dict[str, Runs]) -> None:
        runs = [run for part in results.values() for runs in part.values() for run in runs]
        super().__init__("; ".join(sorted({run["machine"] for run in runs})))
        parts = {
            part: {name: [run["result"] for run in runs] for name, runs in allocators.items()}
            for part, allocators in results.items()
        }
        if jobs := {name: parts[name] for name in WORKLOADS if name in parts}:
            self._memory({name: runs for name, runs in jobs.items() if name in LIVE})
            self._seconds(jobs)
            self._time_ratios(jobs)
        for part, add_table in {
            "latency": self._latency,
            "borrowed": self._borrowed,
            "scaling": self._scaling,
            "exchange": self._exchange,
            "sending": self._sending,
            "jax": self._jax,
        }.items():
            if part in parts:
                add_table(parts[part])
        self._cliffs({name: parts[name] for name in CASES if name in parts})

    def _at_most(self, most: float, ratios: list[float], target: str, style: str = ".3f") -> str:
        self.expect(median(ratios) <= most, target)
        return spread(ratios, style)

    def _memory(self, jobs: dict[str, Runs]) -> None:
        rows = []
        for name, runs in jobs.items():
            live, ours = LIVE[name], runs["millpond"]
            held = {key: max(run["first peaks"]["held"] for run in runs[key]) for key in runs}
            most = OVERLAPPING_RATIO * live if name in OVERLAPPING else 1.02 * live + 32 * MIB
            if (peer := OVERLAPPING.get(name)) in held:
                self.expect(held["millpond"] <= held[peer], f"{name}: held, against {peer}")
            self.expect(held["millpond"] <= most, f"{name}: held")
            miscount = max(abs(run["miscount"]) for run in ours)
            self.expect(miscount <= 32 * MIB, f"{name}: held agrees with the driver")
            later = max(run["later peaks"]["held"] / run["later peaks"]["live"] for run in ours)
            rows.append(
                {
                    "Job": name,
                    "Peak live, GiB": f"{live / 2**30:.2f}",
                    **{key: f"{size / live:.3f}" for key, size in held.items()},
                    "over two calls": f"{later:.3f}",
                    "miscount, MiB": f"{miscount / MIB:.0f}",
                }
            )
        self.table("Peak held / peak live", rows)

    def _seconds(self, jobs: dict[str, Runs]) -> None:
        rows = []
        for name, runs in jobs.items():
            stock = runs["PyTorch"][0]["checksums"][0]
            ours = [checksum for run in runs["millpond"] for checksum in run["checksums"]]
            tolerance = 0 if name in BITWISE_REPEATABLE else ATOMICS_TOLERANCE
            agrees = all(math.isclose(mine, stock, rel_tol=tolerance) for mine in ours)
            self.expect(agrees, f"{name}: checksums")
            difference = max(abs(mine / stock - 1) for mine in ours)
            rows.append(
                {
                    "Job": name,
                    **{key: f"{median(_each(runs[key], 'warm')):.2f}" for key in runs},
                    "checksums differ by": f"{difference:.0e}" if difference else "0",
                }
            )
        self.table("Warm time, s", rows)

    def _time_ratios(self, jobs: dict[str, Runs]) -> None:
        rows = []
        for name, runs in jobs.items():
            ours, stock, row = runs["millpond"], runs["PyTorch"], {"Job": name}
            for heading, call, base, most in (
                ("warm / PyTorch's", "warm", _each(stock, "warm"), _most_warm(name)),
                ("first / PyTorch's", "first", _each(stock, "first"), 1.03),
                ("tight card / warm", "tight", _each(ours, "warm"), 1.05),
                ("with `spill` / warm", "may spill", _each(ours, "warm"), 1.01),
                ("recorded / warm", "recorded", _each(ours, "warm"), 1.03),
            ):
                if call in ours[0]:
                    ratios = _ratios(_each(ours, call), base)
                    row[heading] = self._at_most(most, ratios, f"{name}: {heading}")
            rows.append(row)
        self.table("millpond's time", rows)

    def _cliffs(self, cases: dict[str, Runs]) -> None:
        rows = []
        for name, runs in cases.items():
            held = {key: median(_each(runs[key], "held_mib")) for key in runs}
            least = min(held["PyTorch"], held["expandable"])
            self.expect(held["millpond"] <= 1.02 * least + 32, f"{name}: held")
            row = {"Case": name, "ms": "", "/ PyTorch": ""}
            if "ms" in runs["millpond"][0]:
                ms = {key: _each(runs[key], "ms") for key in runs}
                row["ms"] = " / ".join(f"{median(times):.4g}" for times in ms.values())
                ratios = _ratios(ms["millpond"], ms["PyTorch"])
                row["/ PyTorch"] = self._at_most(1.05, ratios, f"{name}: time", ".2f")
            row["Held, MiB"] = " / ".join(f"{value:,.0f}" for value in held.values())
            ratio = f"{held['millpond'] / least:.2f}" if least else ""
            rows.append(row | {"/ the better peer": ratio})
        self.table("Hard cases: PyTorch / expandable / millpond", rows)

    def _latency(self, runs: Runs) -> None:
        rows = []
        for case, least in SPEEDUPS.items():
            cases = {key: _each(runs[key], case) for key in runs}
            times = {key: _each(cases[key], "time") for key in runs}
            speedups = _ratios(times["PyTorch"], times["millpond"])
            self.expect(median(speedups) >= least, f"{case}: latency")
            row = {"Case": case, **{key: f"{median(times[key]):,.0f}" for key in runs}}
            row["PyTorch / millpond"] = spread(speedups, ".1f")
            if "2,000" in case or "threads" in case:
                held = (max(_each(cases[key], "held / live")) for key in ("PyTorch", "millpond"))
                row["held / live: PyTorch, millpond"] = "{:.2f}, {:.2f}".format(*held)
            rows.append(row)
        self.table("One allocate and free through PyTorch's interface, ns", rows)

    def _borrowed(self, runs: Runs) -> None:
        times = {
            "cuMemAllocAsync": _each(runs["PyTorch"], "cuMemAllocAsync"),
            "through the tap": _each(runs["millpond"], "cuMemAllocAsync"),
            "millpond": _each(runs["millpond"], "millpond"),
        }
        speedups = _ratios(times["cuMemAllocAsync"], times["millpond"])
        self.expect(median(speedups) >= 2, "a native stream, against cuMemAllocAsync")
        self.expect(median(times["millpond"]) < RMM_POOL_NS, "a native stream, against RMM")
        row = {key: spread(values, ",.0f") for key, values in times.items()}
        row["cuMemAllocAsync / millpond"] = spread(speedups, ".1f")
        self.table("One allocate and free on a native stream, ns", [row])

    def _scaling(self, runs: Runs) -> None:
        title = "One allocate and free of up to 1 MiB through the C ABI, ns"
        scaling.add_table(self, title, runs["millpond"])

    def _exchange(self, runs: Runs) -> None:
        rows: dict[str, dict[str, str]] = {}
        for key in runs["millpond"][0]:
            streams, call = key.split(" ", 1)
            peer, most = CALLS.get(call, (call, 1.25))
            stock, ours = _each(runs["PyTorch"], f"{streams} {peer}"), _each(runs["millpond"], key)
            heading = "one stream" if streams == "one" else "two streams"
            row = rows.setdefault(call, {"Call": f"`{call}`"})
            row[f"{heading}: stock, millpond"] = f"{median(stock):.1f}, {median(ours):.1f}"
            ratios = _ratios(ours, stock)
            row[f"{heading}: ratio"] = self._at_most(most, ratios, f"{call} on {heading}", ".2f")
        self.table("Calls from Python, us", list(rows.values()))

    def _sending(self, runs: Runs) -> None:
        (peers_time,) = runs["PyTorch"][0].values()
        rows = [{"Route": "stock `torch.multiprocessing`", "Time": f"{peers_time:.0f}"}]
        for route, time in runs["millpond"][0].items():
            self.expect(2 * time <= peers_time, f"sending by {route}")
            speedup = f"{peers_time / time:.1f}"
            rows.append(
                {"Route": f"millpond, `{route}`", "Time": f"{time:.0f}", "Stock / this": speedup}
            )
        self.table("One 4 MiB tensor to another process, us", rows)

    def _jax(self, runs: Runs) -> None:
        (stock,), (ours,) = runs["PyTorch"], runs["millpond"]
        ratio = ours["step"] / stock["step"]
        self.expect(ratio <= 1.03, "JAX: time")
        agrees = math.isclose(ours["checksum"], stock["checksum"], rel_tol=ATOMICS_TOLERANCE)
        self.expect(agrees, "JAX: checksums")
        times = {"Stock": f"{stock['step']:.0f}", "millpond": f"{ours['step']:.0f}"}
        self.table("One step of a JAX training loop, us", [{**times, "Ratio": f"{ratio:.3f}"}])


def _most_warm(job: str) -> float:
    return 0.95 if job == "small_ops" else 1.01


def _each(runs: list[Any], key: str) -> list[Any]:
    return [run[key] for run in runs]


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [first / second for first, second in zip(above, below, strict=True)]


if __name__ == "__main__":
    folder, section = sys.argv[1:]
    found = {file.stem: json.loads(file.read_text()) for file in Path(folder).glob("*.json")}
    sys.exit(Tables(found).finish(section))
