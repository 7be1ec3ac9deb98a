"""Run the benchmark beside PyTorch's three modes, and write the tables in docs/benchmarks.md.

Each part's result is a file. Finished parts are skipped, so a run can be stopped and resumed.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import tables
from workloads import WORKLOADS

import millpond
from millpond.adapters import torch_shim

HERE = Path(__file__).parent
PARTS = [*WORKLOADS, "latency", "exchange", "sending", "jax"]
ALLOCATORS = {
    "PyTorch": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "millpond": "",
    "millpond C ABI": "",
}


def allocators_for(part: str, peers: list[str]) -> list[str]:
    if part in ("exchange", "sending", "jax"):
        return ["PyTorch", "millpond"]
    return [*peers, "millpond", *(["millpond C ABI"] if part == "latency" else [])]


def start(part: str, allocator: str, latency_library: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, HERE / "measure.py", part, allocator, latency_library],
        env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def build_latency_library(output: Path) -> None:
    package, torch = Path(millpond.cmake_prefix()), torch_shim.torch_dir()
    flags = torch_shim.flags(package, torch / "include", torch_shim.known_minor())
    libraries = [f"-L{torch / 'lib'}", f"-L{package / 'lib'}", "-lc10", "-lc10_cuda", "-lmillpond"]
    command = [os.environ.get("CXX", "c++"), *flags, "-std=c++20", "-O2", "-shared", "-fPIC"]
    subprocess.run([*command, HERE / "latency.cpp", "-o", output, *libraries], check=True)


def measure(parts: list[str], peers: list[str], results: Path) -> None:
    """All processes import together, and then have the machine one at a time."""
    library = results.resolve() / "latency.so"
    workers = {
        part: {name: start(part, name, library) for name in allocators_for(part, peers)}
        for part in parts
    }
    if "latency" in parts:
        build_latency_library(library)
    for group in workers.values():
        for worker in group.values():
            worker.stdout.readline()
    for part, group in workers.items():
        found = {}
        for name, worker in group.items():
            output, _ = worker.communicate("go\n")
            if worker.returncode != 0:
                raise SystemExit(f"{part} failed under {name}")
            found[name] = json.loads(output.splitlines()[-1])
        (results / f"{part}.json").write_text(json.dumps(found, indent=1))
        print(f"{part}: done", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=HERE.parent / "build/benchmark")
    parser.add_argument("--quick", action="store_true", help="with PyTorch's default mode only")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    options.results.mkdir(parents=True, exist_ok=True)
    files = {part: options.results / f"{part}.json" for part in PARTS}
    peers = list(ALLOCATORS)[: 1 if options.quick else 3]
    measure([p for p in options.parts or PARTS if not files[p].exists()], peers, options.results)

    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    is_whole = len(results) == len(PARTS) and not options.quick
    return tables.Tables(results).finish("on a GPU" if is_whole else None)


if __name__ == "__main__":
    sys.exit(main())
