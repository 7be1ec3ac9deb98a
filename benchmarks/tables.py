"""The benchmark's tables, and its targets."""

import math
from typing import Any

from report import Report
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
OVERLAPPING = ("prefetch_streams", "pipeline_streams")
ATOMICS_TOLERANCE = 1e-3
# Each of ours, the stock call that it stands for, and the most of that call's time it may take.
CONVERSIONS = {
    "millpond.convert(tensor, 'cupy')": ("cupy.from_dlpack(tensor)", 1 / 3),
    "millpond.convert(array, 'torch')": ("torch.from_dlpack(array)", 1),
}


class Tables(Report):
    def __init__(self, results: dict[str, dict[str, Any]]) -> None:
        machines = {run["machine"] for part in results.values() for run in part.values()}
        super().__init__("; ".join(sorted(machines)))
        parts = {
            part: {allocator: run["result"] for allocator, run in runs.items()}
            for part, runs in results.items()
        }
        if jobs := {name: parts[name] for name in WORKLOADS if name in parts}:
            self._memory({name: runs for name, runs in jobs.items() if name in LIVE})
            self._times(jobs)
        if "latency" in parts:
            self._latency(parts["latency"])
        if "exchange" in parts:
            self._exchange(parts["exchange"]["PyTorch"], parts["exchange"]["millpond"])
        if "sending" in parts:
            self._sending(parts["sending"]["PyTorch"], parts["sending"]["millpond"])
        if "jax" in parts:
            self._jax(parts["jax"]["PyTorch"], parts["jax"]["millpond"])

    def _memory(self, jobs: dict[str, Any]) -> None:
        rows = []
        for name, runs in jobs.items():
            live, ours = LIVE[name], runs["millpond"]
            most = 1.11 * live if name in OVERLAPPING else 1.05 * live + 64 * MIB
            self.expect(ours["first"]["held"] <= most, f"{name}: held")
            self.expect(abs(ours["miscount"]) <= 32 * MIB, f"{name}: held agrees with the driver")
            rows.append(
                {
                    "Job": name,
                    "Peak live, GiB": f"{live / 2**30:.2f}",
                    **{key: f"{run['first']['held'] / live:.3f}" for key, run in runs.items()},
                    "over three calls": f"{ours['all']['held'] / ours['all']['live']:.3f}",
                    "miscount, MiB": f"{ours['miscount'] / MIB:.0f}",
                }
            )
        self.table("Peak held / peak live", rows)

    def _times(self, jobs: dict[str, Any]) -> None:
        rows = []
        for name, runs in jobs.items():
            ours, stock = runs["millpond"], runs["PyTorch"]
            tolerance = 0 if name in BITWISE_REPEATABLE else ATOMICS_TOLERANCE
            pairs = list(zip(_checksums(ours), _checksums(stock), strict=True))
            agrees = all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs)
            self.expect(agrees, f"{name}: checksums")
            self.expect(ours["warm"] <= 1.05 * stock["warm"], f"{name}: warm time")
            difference = max(abs(mine / theirs - 1) for mine, theirs in pairs)
            rows.append(
                {
                    "Job": name,
                    **{key: f"{run['warm']:.2f}" for key, run in runs.items()},
                    "millpond / PyTorch": f"{ours['warm'] / stock['warm']:.3f}",
                    "checksums differ by": f"{difference:.0e}" if difference else "0",
                }
            )
        self.table("Warm time, s", rows)

    def _latency(self, runs: dict[str, dict[str, float]]) -> None:
        rows = []
        for case, stock in runs["PyTorch"].items():
            speedup = stock / runs["millpond"][case]
            self.expect(speedup >= 2, f"{case}: latency")
            times = {key: f"{run[case]:,.0f}" for key, run in runs.items()}
            rows.append({"Case": case, **times, "PyTorch / millpond": f"{speedup:.1f}"})
        self.table("One allocate and free from C++, ns", rows)

    def _exchange(self, stock: dict[str, float], ours: dict[str, float]) -> None:
        rows: dict[str, dict[str, str]] = {}
        for key, time in ours.items():
            streams, call = key.split(" ", 1)
            peer, most = CONVERSIONS.get(call, (call, 1.15))
            peers_time = stock[f"{streams} {peer}"]
            self.expect(time <= most * peers_time, f"{call} on {streams} stream(s)")
            heading = "one stream" if streams == "one" else "two streams"
            row = rows.setdefault(call, {"Call": f"`{call}`"})
            row[f"stock, {heading}"] = f"{peers_time:.1f}"
            row[f"millpond, {heading}"] = f"{time:.1f} ({time / peers_time:.2f} x)"
        self.table("Calls from Python, us", list(rows.values()))

    def _sending(self, stock: dict[str, float], ours: dict[str, float]) -> None:
        (peers_time,) = stock.values()
        rows = [{"Route": "stock `torch.multiprocessing`", "Time": f"{peers_time:.0f}"}]
        for route, time in ours.items():
            self.expect(2 * time <= peers_time, f"sending by {route}")
            speedup = f"{peers_time / time:.1f}"
            rows.append(
                {"Route": f"millpond, `{route}`", "Time": f"{time:.0f}", "Stock / this": speedup}
            )
        self.table("One 4 MiB tensor to another process, us", rows)

    def _jax(self, stock: dict[str, float], ours: dict[str, float]) -> None:
        ratio = ours["step"] / stock["step"]
        self.expect(ratio <= 1.03, "JAX: time")
        agrees = math.isclose(ours["checksum"], stock["checksum"], rel_tol=ATOMICS_TOLERANCE)
        self.expect(agrees, "JAX: checksums")
        times = {"Stock": f"{stock['step']:.0f}", "millpond": f"{ours['step']:.0f}"}
        self.table("One step of a JAX training loop, us", [{**times, "Ratio": f"{ratio:.3f}"}])


def _checksums(run: dict[str, Any]) -> list[float]:
    return [run["checksum"], *run["warm_checksums"]]
