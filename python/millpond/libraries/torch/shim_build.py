"""Building the allocator shim against the installed PyTorch, whose C++ ABI changes with each minor.

The package's build runs this file as a script, so it imports nothing from the package.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

KNOWN_MINORS = range(11, 17)
_FIRST_CXX20_MINOR = 12


class ShimError(Exception):
    """The text completes "because ..."."""


def find(package: Path) -> Path | None:
    name = _file_name(package)
    return next(filter(Path.exists, [package / "lib" / name, _cache() / name]), None)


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
            partial = shim.with_suffix(".partial")
            libraries = [f"-L{torch_dir() / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
            pool = [f"-L{library_dir}", "-lmillpond"]
            compile_shim(project, ["-shared", "-o", str(partial), *libraries, *pool])
            partial.rename(shim)
    return shim


def flags(project: Path, torch_include: Path, minor: int) -> list[str]:
    """PyTorch's wheels lack CUDA's headers, so those of its dependencies or a toolkit are used."""
    nvidia = torch_dir().parent / "nvidia"
    cuda_homes = [nvidia / "cu13", nvidia / "cuda_runtime", nvidia / "cublas", nvidia / "cuda_cccl"]
    cuda_homes += [torch_dir().parent / "triton/backends/nvidia"]
    cuda_homes += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    return [
        f"-std=c++{20 if minor >= _FIRST_CXX20_MINOR else 17}",
        f"-DMILLPOND_TORCH_MINOR={minor}",
        f"-I{project / 'include'}",
        f"-isystem{torch_include}",
        *(f"-isystem{home / 'include'}" for home in cuda_homes),
    ]


def compile_shim(project: Path, more: list[str], torch: tuple[Path, int] | None = None) -> None:
    """`torch` is the include directory and minor version of another PyTorch than this one."""
    include, minor = torch or (torch_dir() / "include", known_minor())
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *flags(project, include, minor),
        *["-O2", "-fPIC", "-fno-plt", "-fvisibility=hidden"],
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
