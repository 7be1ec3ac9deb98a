"""`millpond doctor`: what this machine has, and what will not work on it."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import __version__, _native
from ..base.devices import has_gpu
from ..base.sizes import in_units
from ..errors import DeviceError, InstallError
from ..libraries import INSTALLABLE
from ..libraries.torch import shim_build
from ..startup.installation import install, is_available, prepared_adapter

_CONTEXT_EVENTS_SINCE = 12050
_JAX_MODES = {
    "one pool": "on the pool, as a test allocation proved",
    "cooperating": "cooperating: it keeps its own pool, which is trimmed when the card is full",
    "left alone": "left alone, as its own XLA settings ask",
    "not started": "it has no CUDA back end",
}


def add_to(commands: Any) -> None:
    commands.add_parser("doctor", help="say what works on this machine").set_defaults(main=main)


def main(_options: argparse.Namespace) -> int:
    print(f"millpond {__version__} on Python {platform.python_version()}")
    state = "" if _native.is_enabled() else " (install() and `millpond run` change nothing)"
    print(f"settings: {os.environ.get('MILLPOND') or 'the defaults'}{state}")
    print(*_devices(), f"torch: {_torch()}", sep="\n")
    for name in INSTALLABLE[1:]:
        print(f"{name}: {_other(name)}")
    return 0


def _devices() -> Iterator[str]:
    yield f"cpu: {in_units(_native.device_info(_native.HOST)[1])}"
    try:
        gpus = [_native.device_info(device) for device in range(_native.gpu_count())]
    except DeviceError as error:
        yield f"cuda: no GPU, so only the host device and `millpond replay` will work: {error}"
        return
    for device, (name, capacity, stitches, driver) in enumerate(gpus):
        version = f"{driver // 1000}.{driver % 1000 // 10}"
        yield f"cuda:{device}: {name}, {in_units(capacity)}, CUDA {version}"
        if stitches:
            yield "  cudaIpcGetMemHandle on its memory needs MILLPOND=backing=malloc"
        else:
            yield "  backed by cuMemAlloc: no stitching, so the pool will hold more"
        if driver < _CONTEXT_EVENTS_SINCE:
            yield "  its driver has no context-wide event: borrowed streams will block the host"


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "not found"
    version = importlib.metadata.version("torch")
    if not shim_build.has_cuda():
        return f"{version}, built without CUDA: only exchanges on the host will work"
    try:
        shim_build.find_or_build(Path(_native.__file__).parent)
    except (shim_build.ShimError, OSError) as error:
        return f"{version}, through the pluggable allocator with fewer features, because {error}"
    return f"{version}, with the full allocator"


def _other(name: str) -> str:
    if not is_available(name):
        return "not found"
    try:
        adapter = prepared_adapter(name)
    except InstallError as error:
        return f"will be left alone: {error}"
    if name == "jax" and has_gpu() and _native.is_enabled():
        install("jax")
        importlib.import_module("jax").devices()
        return _JAX_MODES[vars(adapter).get("mode", "not started")]
    return "supported"
