"""Time a library that has no adapter, on the stock allocators and through the driver tap."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import apart
import torch
from report import Report, spread

import millpond
from millpond.libraries.torch import shim_build

ROUNDS = 3
# Each case has the tap's mode, the size for cudaMalloc, and the speed-up that is its target.
CASES = {
    "`raw_alloc_with_stream`, on the library's own stream": ("watch", None, 4),
    "`cudaMalloc` of 4 MiB": ("pool", 4 << 20, 10),
    "`cudaMalloc` of 1 GiB": ("pool", 1 << 30, 100),
}


def build(library: Path) -> None:
    """CUDA_HOME names the toolkit that has the static runtime."""
    pytorch, cuda = shim_build.torch_dir(), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    package = Path(millpond.cmake_prefix())
    flags = shim_build.flags(package, shim_build.installed())
    runtime = [cuda / "lib64/libcudart_static.a", "-ldl", "-lrt"]
    command = [os.environ.get("CXX", "c++"), *flags, "-std=c++20", "-O2", "-shared", "-fPIC"]
    inputs = [Path(__file__).with_suffix(".cpp"), *runtime, f"-L{pytorch / 'lib'}", "-lc10_cuda"]
    subprocess.run([*command, *inputs, "-o", library], check=True)


def measure(path: str, size: int | None) -> float:
    millpond.install()
    torch.ones(1, device="cuda")
    library = ctypes.CDLL(path)
    step = library.malloc_step if size else library.own_stream_step
    step.restype = ctypes.c_double
    return float(step(ctypes.c_size_t(size)) if size else step())


def main() -> int:
    report, rows = Report(torch.cuda.get_device_name()), []
    with tempfile.TemporaryDirectory() as folder:
        build(library := Path(folder) / "native.so")
        for case, (mode, size, target) in CASES.items():
            pairs = [
                [
                    apart.call(settings, measure, str(library), size)
                    for settings in ("off", f"native={mode}")
                ]
                for _ in range(ROUNDS)
            ]
            speedups = [stock / ours for stock, ours in pairs]
            report.expect(statistics.median(speedups) >= target, f"{case}: {target} x")
            stock, ours = (spread(list(times), ",.0f") for times in zip(*pairs, strict=True))
            rows.append(
                {"Case": case, "Stock": stock, "millpond": ours, "Ratio": spread(speedups, ".1f")}
            )
    report.table("One allocate and free from a library with a static runtime, ns", rows)
    return report.finish(None)


if __name__ == "__main__":
    sys.exit(main())
