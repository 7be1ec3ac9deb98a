"""Building the allocator shim against the installed PyTorch, whose C++ ABI changes with each minor.

The package's build runs this file as a script, so it imports nothing from the package.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

KNOWN_MINORS = range(8, 17)
_FIRST_CXX20_MINOR = 12


class ShimError(Exception):
    """The text completes "because ..."."""


class Target(NamedTuple):
    """A PyTorch to compile against."""

    torch: Path
    minor: int
    cuda_homes: tuple[Path, ...]


def installed() -> Target:
    """PyTorch's wheels lack CUDA's headers, so those of its dependencies or a toolkit are used."""
    packages = torch_dir().parent
    homes = [packages / "nvidia" / name for name in ("cu13", "cuda_runtime", "cublas", "cuda_cccl")]
    homes += [packages / "triton/backends/nvidia", Path(os.getenv("CUDA_HOME", "/usr/local/cuda"))]
    return Target(torch_dir(), known_minor(), tuple(homes))


def prebuilt_name(torch: Path, cuda_major: int | None = None) -> str:
    """A wheel's shim serves the builds of one commit. A nightly or a vendor's fork has another."""
    facts = runpy.run_path(str(torch / "version.py"))
    release = facts["__version__"].partition("+")[0]
    cuda = cuda_major or str(facts["cuda"]).partition(".")[0]
    return f"torch-{release}-{facts['git_version'][:12]}-cu{cuda}.so"


def find(package: Path) -> Path | None:
    name = _file_name(package)
    places = [package / "lib" / name, package / "lib" / prebuilt_name(torch_dir()), _cache() / name]
    return next(filter(Path.exists, places), None)


def find_or_build(package: Path) -> Path:
    return find(package) or build(package, package / "lib", _cache())


def build(project: Path, library_dir: Path, directory: Path) -> Path:
    """Build once into `directory`, however many processes ask at the same time."""
    shim = directory / _file_name(project)
    directory.mkdir(parents=True, exist_ok=True)
    with shim.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not shim.exists():
            print(
                f"millpond: building the allocator for PyTorch {_version()}, once. "
                "This takes up to a minute.",
                file=sys.stderr,
                flush=True,
            )
            link(project, installed(), library_dir, shim.with_suffix(".partial"))
            shim.with_suffix(".partial").rename(shim)
    return shim


def link(
    project: Path, target: Target, library_dir: Path, shim: Path, more: Sequence[str] = ()
) -> None:
    libraries = [f"-L{target.torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    pool = [f"-L{library_dir}", "-lmillpond"]
    compile_shim(project, target, ["-shared", "-o", str(shim), *libraries, *pool, *more])


def flags(project: Path, target: Target) -> list[str]:
    return [
        f"-std=c++{20 if target.minor >= _FIRST_CXX20_MINOR else 17}",
        f"-DMILLPOND_TORCH_MINOR={target.minor}",
        f"-I{project / 'include'}",
        *(f"-isystem{home / 'include'}" for home in (target.torch, *target.cuda_homes)),
    ]


def compile_shim(project: Path, target: Target, more: list[str]) -> None:
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *flags(project, target),
        *["-O2", "-DNDEBUG", "-fPIC", "-fno-plt", "-fvisibility=hidden"],
        *[f"-I{project / 'shims/torch'}", "-xc++", "-"],
        *more,
    ]
    # As one unit, since nearly all of the time goes to PyTorch's headers.
    unit = "".join(f'#include "{file.name}"\n' for file in _sources(project, "*.cpp"))
    try:
        result = subprocess.run(command, input=unit, capture_output=True, text=True)
    except OSError as error:
        raise ShimError(f"no C++ compiler can be run ({error}); install g++ or set CXX") from None
    if result.returncode != 0:
        raise ShimError(f"its allocator did not compile:\n{result.stderr[:2000]}")


def known_minor() -> int:
    major, minor = map(int, _version().split(".")[:2])
    if major != 2 or minor not in KNOWN_MINORS:
        raise ShimError(f"it does not know the allocator interface of PyTorch {_version()}")
    return minor


def has_cuda() -> bool:
    return (torch_dir() / "lib/libc10_cuda.so").exists()


def torch_dir() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ShimError("PyTorch is not installed")
    return Path(spec.origin).parent


def _version() -> str:
    return importlib.metadata.version("torch")


def _sources(project: Path, pattern: str) -> list[Path]:
    return sorted((project / "shims/torch").glob(pattern))


def _file_name(project: Path) -> str:
    known_minor()
    inputs = [*_sources(project, "*"), *sorted((project / "include/millpond").iterdir())]
    inputs.append(torch_dir() / "version.py")  # It names the CUDA version and the commit.
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()
    return f"torch-{_version()}-{digest[:16]}.so"


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "millpond"


if __name__ == "__main__":
    try:
        if has_cuda():
            wanted = build(*map(Path, sys.argv[1:]))
            for stale in set(wanted.parent.glob("*.so")) - {wanted}:
                stale.unlink()
    except ShimError as error:
        print(f"millpond: the allocator for PyTorch is left for its first use, because {error}")
