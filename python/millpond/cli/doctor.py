"""`millpond doctor`: what this machine has, and what will not work on it."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import warnings
from pathlib import Path
from typing import Any

from .. import __version__, _native
from ..arrays.array import empty
from ..base.devices import has_gpu
from ..base.sizes import in_units
from ..base.stream import CPUStream
from ..errors import DeviceError, InstallError, OutOfMemoryError
from ..libraries import INSTALLABLE
from ..libraries.torch import shim_build
from ..startup.installation import install, is_available, prepared_adapter
from ..streams.operations import new_stream, sleep, wait_stream

_CONTEXT_EVENTS_SINCE = 12050
_JAX_MODES = {
    "one pool": "on the pool, as a test allocation proved",
    "cooperating": "cooperating: it keeps its own pool, which is trimmed when the card is full",
    "left alone": "left alone: its settings name another allocator, or a GPU has no memory pools",
    "not started": "it has no CUDA back end",
}


def add_to(commands: Any) -> None:
    commands.add_parser("doctor", help="say what works on this machine").set_defaults(main=main)


def main(_options: argparse.Namespace) -> int:
    print(f"millpond {__version__} on Python {platform.python_version()}")
    state = "" if _native.is_enabled() else " (install() and `millpond run` change nothing)"
    print(f"settings: {os.environ.get('MILLPOND') or 'the defaults'}{state}")
    print(f"cpu: {in_units(_native.device_info(_native.HOST)[1])}")
    _native.install_tap()
    try:
        gpus = range(_native.gpu_count())
    except DeviceError as error:
        print(f"cuda: no GPU, so only the host device and `millpond replay` will work: {error}")
        gpus = range(0)
    working = [_examine(gpu) for gpu in gpus]
    print(f"driver tap: {_tap()}")
    print(f"torch: {_torch()}")
    for name in INSTALLABLE[1:]:
        print(f"{name}: {_other(name)}")
    return 0 if all(working) else 1


def _examine(gpu: int) -> bool:
    try:
        name, capacity, _, driver = _native.device_info(gpu)
        print(
            f"cuda:{gpu}: {name}, {in_units(capacity)}, CUDA {driver // 1000}.{driver % 1000 // 10}"
        )
        _allocate_launch_and_free(gpu)
    except (DeviceError, OutOfMemoryError) as error:
        print(f"cuda:{gpu} does not work: {error}")
        return False
    print("  allocating, launching and freeing work")
    if _native.device_info(gpu)[2]:
        print("  mode: mapped pages")
    else:
        print("  mode: cuMemAlloc; scattered memory cannot be joined, so the pool will hold more")
    if fallback := _native.describe_fallback(gpu):
        print(f"  on this machine, {fallback}")
    if driver < _CONTEXT_EVENTS_SINCE:
        print("  its driver has no context-wide event: borrowed streams will block the host")
    return True


def _allocate_launch_and_free(gpu: int) -> None:
    stream = new_stream(gpu)
    block = empty(32 << 20, "uint8", gpu, stream)
    sleep(0.001, stream)
    wait_stream(CPUStream, stream)
    del block
    _native.trim(gpu)


def _tap() -> str:
    state, serves, reason, sees_submissions = _native.tap_info()
    if state == "off":
        return "off, so only libraries with an adapter are seen"
    if state == "waiting":
        return "in place, but the driver did not start"
    if state == "failed":
        return f"not in force, so only libraries with an adapter are seen: {reason}"
    text = f"in force; other libraries allocate from the {'pool' if serves else 'driver'}"
    unseen = "; it does not see launches, so handed-over arrays wait for every stream"
    return text if sees_submissions else text + unseen


def _torch() -> str:
    if importlib.util.find_spec("torch") is None:
        return "not found"
    version = importlib.metadata.version("torch")
    if not shim_build.has_cuda():
        return f"{version}, built without CUDA: only exchanges on the host will work"
    try:
        shim_build.find_or_build(Path(_native.__file__).parent)
    except (shim_build.ShimError, OSError) as error:
        how = f"through the pluggable allocator with fewer features, because {error}"
    else:
        how = "with the full allocator"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The warning would repeat `how`.
        state = _other("torch")
    return f"{version}, {how if state == 'supported' else state}"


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
