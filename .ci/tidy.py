"""Run clang-tidy on every C++ source file, with the flags that build it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from millpond.libraries.torch import shim_build

# Earlier releases also match every check against the system's headers, which takes twice as long.
TIDY = "clang-tidy-22"
PROJECT = Path(__file__).resolve().parents[1]
TORCH = shim_build.flags(PROJECT, shim_build.installed())
BUILD = "build/lint"
FLAGS = {
    "tests": ["-p", BUILD],
    "src": ["-p", BUILD],
    "python": ["-p", BUILD],
    "shims": ["--", *TORCH],
    "benchmarks": ["--", *TORCH, "-std=c++20"],
    "examples": ["--", "-Iinclude"],
}


def is_clean(file: Path) -> bool:
    command = [TIDY, "--quiet", str(file), *FLAGS[file.parts[0]]]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


os.chdir(PROJECT)
# Each file alone, which also proves that it includes what it needs.
options = ["TESTS=ON", "PYTHON=ON", "UNITS=OFF"]
configure = ["cmake", "-S", ".", "-B", BUILD, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None"]
configure += [f"-DPython_EXECUTABLE={sys.executable}", *(f"-DMILLPOND_{one}" for one in options)]
subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
files = [Path(name) for name in sys.argv[1:]] or [
    file
    for folder in FLAGS
    for file in sorted(Path(folder).rglob("*.c*"))
    if file.suffix in (".c", ".cpp")
]
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
    sys.exit(not all(list(workers.map(is_clean, files))))
