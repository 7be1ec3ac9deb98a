"""How much GPU memory a command uses, as NVIDIA's management library (NVML) sees it from outside.

In a container NVML may list processes by the host's ids, or not at all. So a command's processes
are never looked for. Its use is the growth of each GPU's used memory, less the growth of the
processes that were listed before it began.
"""

from .. import _native
from ..errors import DeviceError


def gpus() -> range:
    """In the order of nvidia-smi. Raises DeviceError if there is none."""
    if count := _native.nvml_gpu_count():
        return range(count)
    raise DeviceError("there is no NVIDIA GPU to measure: the driver lists none")


class Gauge:
    """The memory that one GPU has given to new processes since this was made."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._neighbours = set(_native.nvml_processes(gpu))
        self._baseline = self._without_neighbours()

    def read(self) -> int:
        return max(0, self._without_neighbours() - self._baseline)

    def _without_neighbours(self) -> int:
        after = self._of_neighbours()
        while True:  # Until the neighbours' sizes are the same before and after a reading.
            before, used, after = after, _native.nvml_used(self._gpu), self._of_neighbours()
            if before == after:
                return used - after

    def _of_neighbours(self) -> int:
        listed = _native.nvml_processes(self._gpu) if self._neighbours else {}
        return sum(listed.get(pid, 0) for pid in self._neighbours)
