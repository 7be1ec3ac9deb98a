"""Build a manylinux wheel in dist/, with a shim for each release of PyTorch on CUDA 12 and 13.

It downloads each release's real wheel, one at a time, and loads the shims against it.
docs/installing.md says which systems the result is for.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(PROJECT / "python/millpond/libraries/torch"))
import shim_build  # noqa: E402

# The headers, and the libraries that PyTorch's own need.
CUDA_PACKAGES = {
    12: ["nvidia-cuda-runtime-cu12", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-cupti-cu12"],
    13: ["nvidia-cuda-runtime==13.*", "nvidia-cuda-crt==13.*", "nvidia-cuda-cupti==13.*"],
}
TORCH_LIBRARIES = ("libc10.so", "libc10_cuda.so", "libtorch_cpu.so")


def run(module: str, *arguments: object) -> str:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def unpack(requirements: list[str], folder: Path, is_wanted: Callable[[str], bool]) -> None:
    run("pip", "download", "-q", "--no-deps", "-d", folder, *requirements)
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, filter(is_wanted, archive.namelist()))
        wheel.unlink()


def torch_releases() -> list[str]:
    versions = json.loads(run("pip", "index", "versions", "--json", "torch"))["versions"]
    known = tuple(f"2.{minor}." for minor in shim_build.KNOWN_MINORS)
    if not versions[0].startswith(known):
        print(f"PyTorch {versions[0]} gets the pluggable allocator until it is in KNOWN_MINORS.")
    return [version for version in reversed(versions) if version.startswith(known)]


def is_needed_of_torch(name: str) -> bool:
    libraries = (f"torch/lib/{library}" for library in (*TORCH_LIBRARIES, "libgomp"))
    return name.startswith(("torch/include/", "torch/version.py", *libraries))


def check_loading(shim: Path, torch: Path, cuda: Path) -> None:
    """With every symbol resolved at once. `cuda` has both major versions' runtimes."""
    folders = [torch / "lib", *cuda.glob("*/nvidia/*/lib")]
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}
    load = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1], os.RTLD_NOW).millpond_torch_install"
    subprocess.run([sys.executable, "-c", load, shim], env=environment, check=True)


def add_shims(package: Path, release: str, work: Path) -> None:
    torch = work / release / "torch"
    unpack([f"torch=={release}"], torch.parent, is_needed_of_torch)

    def add(cuda: int) -> None:
        homes = tuple((work / f"cuda/{cuda}/nvidia").iterdir())
        target = shim_build.Target(torch, int(release.split(".")[1]), homes)
        shim = package / "lib" / shim_build.prebuilt_name(torch, cuda)
        shim_build.link(package, target, package / "lib", shim, ["-s", "-Wl,-rpath,$ORIGIN"])
        check_loading(shim, torch, work / "cuda")
        print(f"{shim.name} loads.", flush=True)

    with ThreadPoolExecutor() as workers:
        list(workers.map(add, CUDA_PACKAGES))
    shutil.rmtree(torch.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="of PyTorch; by default all that it knows")
    releases = parser.parse_args().releases or torch_releases()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        run("build", "--outdir", work / "plain", PROJECT)
        run("wheel", "unpack", "--dest", work / "unpacked", *work.glob("plain/*.whl"))
        (contents,) = (work / "unpacked").iterdir()
        for cuda, packages in CUDA_PACKAGES.items():
            unpack(packages, work / f"cuda/{cuda}", lambda name: name.startswith("nvidia/"))
        for release in releases:
            add_shims(contents / "millpond", release, work)
        run("wheel", "pack", "--dest-dir", work, contents)
        excluded = [f"--exclude={library}" for library in TORCH_LIBRARIES]
        run("auditwheel", "repair", *excluded, "-w", PROJECT / "dist", *work.glob("*.whl"))
        shutil.copy(*work.glob("plain/*.tar.gz"), PROJECT / "dist")


if __name__ == "__main__":
    main()
