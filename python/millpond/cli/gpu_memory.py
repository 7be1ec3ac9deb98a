"""How much GPU memory a command uses, as NVIDIA's management library (NVML) sees it from outside.

In a container NVML may list processes by the host's ids, or not at all. So a command's processes
are never looked for. Its use is the growth of each GPU's used memory, less the growth of the
processes that were listed before it began.
"""

import ctypes
from ctypes import byref, c_char_p, c_uint, c_ulonglong, c_void_p

from ..errors import DeviceError

_MOST_PROCESSES = 1024
_NOT_AVAILABLE = 2**64 - 1


class _Memory(ctypes.Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class _Process(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("used", c_ulonglong), ("instances", c_uint * 2))


class Gpu:
    def __init__(self, nvml: ctypes.CDLL, index: int) -> None:
        self._nvml, self._handle = nvml, c_void_p()
        _call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, byref(self._handle))

    def used(self) -> int:
        _call(self._nvml, "nvmlDeviceGetMemoryInfo", self._handle, byref(memory := _Memory()))
        return int(memory.used)

    def processes(self) -> dict[int, int]:
        """The bytes of each, as far as NVML tells."""
        count, found = c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        if self._nvml.nvmlDeviceGetComputeRunningProcesses_v3(self._handle, byref(count), found):
            return {}
        return {one.pid: one.used for one in found[: count.value] if one.used != _NOT_AVAILABLE}


def gpus() -> list[Gpu]:
    """In the order of nvidia-smi. Raises DeviceError if there is none."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        raise DeviceError(f"there is no NVIDIA GPU to measure: {error}") from None
    nvml.nvmlErrorString.restype = c_char_p
    _call(nvml, "nvmlInit_v2")
    _call(nvml, "nvmlDeviceGetCount_v2", byref(count := c_uint()))
    if count.value == 0:
        raise DeviceError("there is no NVIDIA GPU to measure: the driver lists none")
    return [Gpu(nvml, index) for index in range(count.value)]


class Gauge:
    """The memory that one GPU has given to new processes since this was made."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._neighbours = set(gpu.processes())
        self._baseline = self._without_neighbours()

    def read(self) -> int:
        return max(0, self._without_neighbours() - self._baseline)

    def _without_neighbours(self) -> int:
        after = self._of_neighbours()
        while True:  # Until they have held still around a reading.
            before, used, after = after, self._gpu.used(), self._of_neighbours()
            if before == after:
                return used - after

    def _of_neighbours(self) -> int:
        listed = self._gpu.processes() if self._neighbours else {}
        return sum(listed.get(pid, 0) for pid in self._neighbours)


def _call(nvml: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(nvml, name)(*arguments):
        reason = nvml.nvmlErrorString(status).decode()
        raise DeviceError(f"GPU memory cannot be measured here: {name} says {reason!r}")
