"""cuda.core: the pool as every Device's default memory resource."""

import threading
from typing import Any

from cuda import core

from .. import _native
from ..cuda_core import MemoryResource
from .base import Adapter
from .patching import require_version


class _Chosen(threading.local):
    """The GPUs whose resource is set. Each thread has Device objects of its own."""

    def __init__(self) -> None:
        self.gpus: set[int] = set()


class _CudaCore(Adapter):
    name = "cuda.core"

    def prepare(self) -> None:
        require_version("cuda-core", core.__version__, (1, 0))

    def install(self) -> None:
        stock, chosen = core.Device.memory_resource, _Chosen()

        def choose(device: Any, resource: Any) -> None:
            stock.__set__(device, resource)
            chosen.gpus.add(device.device_id)

        def resource_of(device: Any) -> Any:
            if device.device_id not in chosen.gpus:
                choose(device, MemoryResource(device.device_id))
            return stock.__get__(device)

        _native.set_type_attribute(core.Device, "memory_resource", property(resource_of, choose))


ADAPTER = _CudaCore()
