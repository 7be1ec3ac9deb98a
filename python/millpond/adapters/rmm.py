"""RMM, and so cuDF: the pool as every GPU's memory resource."""

import rmm

from ..errors import InstallError
from ..rmm import memory_resource
from .base import Adapter
from .patching import order_interface, require_version

_GPUS = range(16)  # Counting them would start the driver.


class _Rmm(Adapter):
    name = "rmm"
    reads_interfaces = True

    def prepare(self) -> None:
        require_version("rmm", rmm.__version__, (25, 10))
        present = map(rmm.mr.get_per_device_resource, _GPUS)
        if any(type(resource) is not rmm.mr.CudaMemoryResource for resource in present):
            raise InstallError(
                "RMM has been given another memory resource. Remove that call, or leave RMM out "
                "with millpond.install(libraries=[...])"
            )

    def install(self) -> None:
        for gpu in _GPUS:
            rmm.mr.set_per_device_resource(gpu, memory_resource(gpu))
        order_interface(rmm.DeviceBuffer, self)


ADAPTER = _Rmm()
