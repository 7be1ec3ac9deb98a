"""RMM, and so cuDF: the pool as every GPU's memory resource."""

from typing import Any

import rmm
from rmm._cuda.gpu import getDevice

from ... import _native
from ...errors import InstallError
from ...interop.adapter import Adapter
from ...interop.cuda_array_interface import order_interface
from ...interop.monkeypatch import Function, replace, wraps
from ...interop.versions import require_version
from ..cuda_bindings import follow_peer_access
from .resource import OLDEST_VERSION, memory_resource

_GPUS = range(16)  # Counting them would start the driver.


class _Rmm(Adapter):
    name = "rmm"
    reads_interfaces = True

    def prepare(self) -> None:
        require_version("rmm", rmm.__version__, OLDEST_VERSION)
        present = map(rmm.mr.get_per_device_resource, _GPUS)
        if any(type(resource) is not rmm.mr.CudaMemoryResource for resource in present):
            raise InstallError(
                "RMM has been given another memory resource. Remove that call, or leave RMM out "
                "with millpond.install(libraries=[...])"
            )

    def install(self) -> None:
        # Kept for good: `rmm.reinitialize` drops them, but leaves those of other GPUs set in C++.
        self._resources = [memory_resource(gpu) for gpu in _GPUS]
        self._log_only_gpus_in_use()
        self._count_idle_memory_as_available()
        order_interface(rmm.DeviceBuffer, self)
        follow_peer_access()
        for gpu, resource in enumerate(self._resources):
            rmm.mr.set_per_device_resource(gpu, resource)

    def _is_in_use(self, gpu: int) -> bool:
        """Whether RMM would have a resource for this GPU if we had set none."""
        if gpu not in _GPUS or rmm.mr.get_per_device_resource(gpu) is not self._resources[gpu]:
            return True
        return gpu in _native.devices_in_use() and _native.library_bytes(gpu, "rmm")[1] > 0

    def _log_only_gpus_in_use(self) -> None:
        """RMM opens the same log once for each GPU that has a resource."""

        @wraps(rmm.mr, "get_log_filenames")
        def _(original: Function) -> Function:
            return lambda: {gpu: name for gpu, name in original().items() if self._is_in_use(gpu)}

        @wraps(rmm.mr, "enable_logging")
        def _(_original: Function) -> Function:
            def enable_logging(log_file_name: str | None = None) -> None:
                for gpu, name in (rmm.mr.get_log_filenames() or {getDevice(): None}).items():
                    if name is None:
                        upstream = rmm.mr.get_per_device_resource(gpu)
                        logged = rmm.mr.LoggingResourceAdaptor(upstream, log_file_name)
                        rmm.mr.set_per_device_resource(gpu, logged)

            return enable_logging

        for name in ("get_log_filenames", "enable_logging"):
            replace(rmm, name, getattr(rmm.mr, name))

    def _count_idle_memory_as_available(self) -> None:
        """RMM's own default resource gives freed memory straight back to the driver."""

        @wraps(rmm.mr, "available_device_memory")
        def _(original: Function) -> Function:
            def available_device_memory() -> Any:
                free, total = original()
                gpu = getDevice()
                is_ours = gpu in _native.devices_in_use() and self._serves(gpu)
                return _native.available(gpu) if is_ours else free, total

            return available_device_memory

    def _serves(self, gpu: int) -> bool:
        resource = rmm.mr.get_per_device_resource(gpu)
        while hasattr(resource, "get_upstream"):
            resource = resource.get_upstream()
        return resource in self._resources


ADAPTER = _Rmm()
