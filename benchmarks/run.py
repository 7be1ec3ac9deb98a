"""Run the benchmark beside PyTorch's three modes, and write the tables in docs/benchmarks.md.

Each part's result is a file. Finished parts are skipped, so a run can be stopped and resumed.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import tables
from cliffs import CASES
from workloads import WORKLOADS

import millpond
from millpond.libraries.torch import shim_build

HERE = Path(__file__).parent
_BESIDE_BUSY_STREAMS = [
    name for name, case in CASES.items() if case.__module__.endswith(("independence", "pinned"))
]
# The sections of the page. Each is rewritten once all of its parts have been measured.
SECTIONS = {
    "beside busy streams": _BESIDE_BUSY_STREAMS,
    "hard cases": [name for name in CASES if name not in _BESIDE_BUSY_STREAMS],
    "calls": ["latency", "borrowed", "scaling", "exchange", "sending", "jax"],
    "jobs": list(WORKLOADS),
}
PARTS = [part for parts in SECTIONS.values() for part in parts]
ALLOCATORS = {
    "PyTorch": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "millpond": "",
}
PAIR = ["PyTorch", "millpond"]


def schedule(part: str, options: argparse.Namespace) -> list[str]:
    """Whose turn each process is. Pairs take turns to go first."""
    if part == "scaling":
        return ["millpond"] * options.pairs
    if part in ("sending", "jax"):
        return PAIR
    if part in CASES:
        others = ["expandable"]
    else:
        others = [] if options.quick or part not in WORKLOADS else ["expandable", "cudaMallocAsync"]
    return others + [name for pair in range(options.pairs) for name in PAIR[:: (-1) ** pair]]


def start(allocator: str, library: Path) -> subprocess.Popen[str]:
    settings = {
        "MILLPOND": "on" if allocator == "millpond" else "off",
        "PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator],
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Imports must not start CUDA before a fork.
    }
    return subprocess.Popen(
        [sys.executable, HERE / "measure.py", allocator, library],
        env={**os.environ, **settings},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def ask(server: subprocess.Popen[str], part: str) -> Any:
    print(part, file=server.stdin, flush=True)
    if not (answer := server.stdout.readline()):
        raise SystemExit(f"{part} failed under {server.args[2]}")
    return json.loads(answer)


def build_library(output: Path) -> None:
    package, torch = Path(millpond.cmake_prefix()), shim_build.torch_dir()
    flags = shim_build.flags(package, shim_build.installed())
    libraries = [f"-L{torch / 'lib'}", f"-L{package / 'lib'}", "-lc10", "-lc10_cuda", "-lmillpond"]
    command = [os.environ.get("CXX", "c++"), *flags, "-std=c++20", "-O2", "-shared", "-fPIC"]
    sources = [HERE / name for name in ("latency.cpp", "borrowed.cpp", "scaling.cpp")]
    subprocess.run([*command, *sources, "-o", output, *libraries], check=True)


def measure(parts: list[str], options: argparse.Namespace) -> None:
    library = options.results.resolve() / "steps.so"
    needed = {name for part in parts for name in schedule(part, options)}
    servers = {name: start(name, library) for name in needed}
    if {"latency", "borrowed", "scaling"} & set(parts):
        build_library(library)
    for server in servers.values():
        server.stdout.readline()  # Nothing is timed while another still imports.
    for part in parts:
        runs: dict[str, list[Any]] = {}
        for name in schedule(part, options):
            runs.setdefault(name, []).append(ask(servers[name], part))
        in_order = {name: runs[name] for name in ALLOCATORS if name in runs}
        (options.results / f"{part}.json").write_text(json.dumps(in_order, indent=1))
        print(f"{part}: done", flush=True)
    for server in servers.values():
        server.communicate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--results", type=Path, default=HERE.parent / "build/benchmark")
    parser.add_argument("--quick", action="store_true", help="with PyTorch's default mode only")
    parser.add_argument("--pairs", type=int, default=3, help="the docs need at least 3")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")

    options.results.mkdir(parents=True, exist_ok=True)
    files = {part: options.results / f"{part}.json" for part in PARTS}
    measure([part for part in options.parts or PARTS if not files[part].exists()], options)

    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    status = 0
    for section, parts in SECTIONS.items():
        if found := {part: results[part] for part in parts if part in results}:
            is_whole = len(found) == len(parts) and not options.quick and options.pairs >= 3
            status |= tables.Tables(found).finish(section if is_whole else None)
    return status


if __name__ == "__main__":
    sys.exit(main())
