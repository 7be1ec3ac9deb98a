"""One GPU memory pool for every library in a process.

Importing this package starts no driver and imports no framework.
"""

import importlib
from pathlib import Path
from types import ModuleType

from . import _native
from .arrays.array import Array, empty
from .arrays.exchange import asarray, convert
from .arrays.record_stream import record_stream
from .base.stream import CPUStream, Stream
from .errors import DeviceError, InstallError, OutOfMemoryError, PeerGoneError
from .memory.controls import Stats, reset_peaks, set_limit, stats, trim
from .memory.pausing import offload, pause, resume, tag
from .memory.reports import record, report
from .sharing import Handle, cancel_shares, share
from .startup.installation import install
from .streams.current import current_stream, use_stream
from .streams.operations import default_stream, get_device, is_cuda, new_stream, sleep, wait_stream

__version__ = _native.version()

__all__ = [
    "Array",
    "CPUStream",
    "DeviceError",
    "Handle",
    "InstallError",
    "OutOfMemoryError",
    "PeerGoneError",
    "Stats",
    "Stream",
    "asarray",
    "cancel_shares",
    "cmake_prefix",
    "convert",
    "current_stream",
    "default_stream",
    "empty",
    "get_device",
    "install",
    "is_cuda",
    "new_stream",
    "offload",
    "pause",
    "record",
    "record_stream",
    "report",
    "reset_peaks",
    "resume",
    "set_limit",
    "share",
    "sleep",
    "stats",
    "tag",
    "trim",
    "use_stream",
    "wait_stream",
]


def cmake_prefix() -> str:
    """The CMAKE_PREFIX_PATH under which find_package(millpond) finds this package's library."""
    return str(Path(_native.__file__).parent)


def load_ipython_extension(_shell: object) -> None:
    """For `%load_ext millpond`."""
    install()


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "cuda_core", "rmm", "dask", "ray", "memory_saver"):
        return importlib.import_module(f"millpond.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
