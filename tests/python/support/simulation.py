"""Running PyTorch's CUDA build with no GPU, on the simulated driver and runtime."""

import fcntl
import functools
import hashlib
import subprocess

from . import PROJECT, forked_program, program


@functools.cache
def simulator():
    """The library, built once for each state of its sources, however many processes ask."""
    sim = PROJECT / "tests/sim"
    sources = [*sim.glob("*.[ch]pp"), *sim.glob("runtime/*.cpp")]
    inputs = sorted([*sources, *(PROJECT / "src").glob("*/cuda/driver_api.hpp")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()
    library = PROJECT / f"build/simulator-{digest[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with open(library.parent / "simulator.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return str(library)
        partial = library.with_suffix(".partial")
        folders = [f"-I{folder}" for folder in (sim, PROJECT / "src", PROJECT / "include")]
        unit = "".join(f'#include "{file}"\n' for file in inputs if file.suffix == ".cpp")
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", partial]
        subprocess.run(["c++", *flags, *folders, "-xc++", "-"], input=unit, text=True, check=True)
        partial.rename(library)
    return str(library)


def simulated(source, may_fork=True, **options):
    """Run source on two simulated GPUs of 4 GiB. Tensors can be made and dropped, but not used."""
    return (forked_program if may_fork else program)(source, LD_PRELOAD=simulator(), **options)
