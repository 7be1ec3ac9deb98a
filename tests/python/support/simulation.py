"""Running PyTorch's CUDA build with no GPU, on the simulated driver and runtime."""

import functools
import hashlib
import os
import subprocess

from . import PROJECT, program


@functools.cache
def simulator():
    """The library, built once for each state of its sources."""
    sim = PROJECT / "tests/sim"
    inputs = sorted([*sim.rglob("*.[ch]pp"), *(PROJECT / "src").glob("*/cuda/driver_api.hpp")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()
    library = PROJECT / f"build/simulator-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        folders = [f"-I{folder}" for folder in (sim, PROJECT / "src", PROJECT / "include")]
        sources = [file for file in inputs if file.suffix == ".cpp"]
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", partial]
        subprocess.run(["c++", *flags, *folders, *sources], check=True)
        partial.rename(library)
    return str(library)


def simulated(source, **options):
    """Run source on two simulated GPUs of 4 GiB. Tensors can be made and dropped, but not used."""
    return program(source, LD_PRELOAD=simulator(), **options)
