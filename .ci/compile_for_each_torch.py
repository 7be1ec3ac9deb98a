"""Compile the shim against the headers of each minor release of PyTorch that it knows."""

import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from millpond.libraries.torch import shim_build

# These wheels are a tenth of the size, and have the same headers but for one that is generated.
SMALL_WHEELS = ["--platform=macosx_14_0_arm64", "--only-binary=:all:"]
WITHOUT_THAT_HEADER = "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"


def compile_for(minor: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, *SMALL_WHEELS, f"torch==2.{minor}.*"], check=True)
        (wheel,) = Path(folder).glob("torch-*.whl")
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if name.startswith("torch/include/")]
            archive.extractall(folder, names)
        target = shim_build.Target(Path(folder, "torch"), minor, shim_build.installed().cuda_homes)
        project = Path(__file__).parents[1]
        shim_build.compile_shim(project, target, ["-fsyntax-only", WITHOUT_THAT_HEADER])
    print(f"The shim compiles for PyTorch 2.{minor}.", flush=True)


with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
    list(workers.map(compile_for, shim_build.KNOWN_MINORS))
