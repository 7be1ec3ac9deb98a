"""Device names, and the numbers that the C ABI has for them."""

import re

from .. import _native
from .._native import HOST
from ..errors import DeviceError

DL_CPU = 1
DL_CUDA = 2
DL_CUDA_HOST = 3
DL_ROCM = 10
DL_CUDA_MANAGED = 13

DLDevice = tuple[int, int]


def parse(device: object) -> int | None:
    """Read "cpu", "cuda:1", a GPU's index, or a library's device. Plain "cuda" gives None."""
    name = getattr(device, "id", device)  # CuPy's devices
    if isinstance(name, int) and not isinstance(name, bool):
        name = f"cuda:{name}"
    match = re.fullmatch(r"(cpu)(?::0)?|cuda(?::([0-9]{1,9}))?", str(name))
    if match is None:
        raise ValueError(f"{device!r} is not a device: use 'cpu', 'cuda' or 'cuda:N'")
    if match[1]:
        return HOST
    return int(match[2]) if match[2] else None


def name_of(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def has_gpu() -> bool:
    """Starts the driver, if there is one."""
    try:
        return _native.gpu_count() > 0
    except DeviceError:
        if _native.has_started_driver():  # Then this is a fork, and the host is no substitute.
            raise
        return False


def from_dl(device: DLDevice) -> int | None:
    """The device that orders work on such memory, or None if millpond does not drive it."""
    kind, index = device
    if kind in (DL_CUDA, DL_CUDA_MANAGED):
        return index
    return HOST if kind in (DL_CPU, DL_CUDA_HOST) else None


def to_dl(device: int) -> DLDevice:
    return (DL_CPU, 0) if device == HOST else (DL_CUDA, device)


def name_of_dl(device: DLDevice) -> str:
    if (driven := from_dl(device)) is not None:
        return name_of(driven)
    kind, index = device
    return f"rocm:{index}" if kind == DL_ROCM else f"dlpack{kind}:{index}"
