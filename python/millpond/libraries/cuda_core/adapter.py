"""cuda.core: the pool as every Device's default memory resource."""

import importlib
import threading
from typing import Any

from cuda import core

from ... import _native
from ...interop.adapter import Adapter
from ...interop.monkeypatch import Function, replace, wraps
from ...interop.versions import require_version
from ...memory.controls import idle_bytes
from ..cuda_bindings import follow_peer_access
from .resource import OLDEST_VERSION, MemoryResource

_STOCK = core.DeviceMemoryResource


class _Attributes:
    """The statistics are the shared pool's. The rest tunes the driver's pool, which stays idle."""

    def __init__(self, gpu: int, stock: object) -> None:
        vars(self).update(_gpu=gpu, _stock=stock)

    @property
    def used_mem_current(self) -> int:
        return _native.library_bytes(self._gpu, "cuda.core")[0]

    @property
    def used_mem_high(self) -> int:
        return _native.library_bytes(self._gpu, "cuda.core")[1]

    @property
    def reserved_mem_current(self) -> int:
        return self.used_mem_current + idle_bytes(self._gpu)

    @property
    def reserved_mem_high(self) -> int:
        return max(self.used_mem_high, self.reserved_mem_current)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._stock, name, value)
        if name in ("used_mem_high", "reserved_mem_high"):
            _native.reset_library_peaks(self._gpu, "cuda.core")


class _DefaultResource(MemoryResource, _STOCK):  # type: ignore[misc,valid-type]
    """Allocates from the shared pool, and is in all else the resource that it replaces."""

    def __init__(self, gpu: int) -> None:
        _STOCK.__init__(self, gpu)
        MemoryResource.__init__(self, gpu)

    @property
    def attributes(self) -> _Attributes:
        return _Attributes(self.device_id, super().attributes)

    if hasattr(_STOCK, "trim"):

        def trim(self, min_bytes_to_keep: int = 0) -> None:
            super().trim(min_bytes_to_keep)
            _native.trim_to(self.device_id, min_bytes_to_keep)


def _in_place_of(present: Any, gpu: int) -> Any:
    """A resource that the program has set stays."""
    if type(present) is _STOCK and not present.is_handle_owned:
        return _DefaultResource(gpu)
    if type(present).__name__ == "_SynchronousMemoryResource":  # The GPU has no memory pools.
        return MemoryResource(gpu)
    return present


def _follow_peer_accessible_by() -> None:
    """Access to the driver's pool of a GPU stands for access to the shared one."""
    peer_access = importlib.import_module("cuda.core._memory._peer_access_utils")

    @wraps(peer_access, "_apply_peer_access_diff")
    def _(original: Function) -> Function:
        def apply(mr: Any, to_add: Any, to_remove: Any) -> None:
            original(mr, to_add, to_remove)
            if not mr.is_handle_owned:
                for peer in mr.peer_accessible_by:
                    _native.allow_peer(mr.device_id, peer.device_id)

        return apply


class _Chosen(threading.local):
    """The GPUs whose resource is set. Each thread has Device objects of its own."""

    def __init__(self) -> None:
        self.gpus: set[int] = set()


class _CudaCore(Adapter):
    name = "cuda.core"

    def prepare(self) -> None:
        require_version("cuda-core", core.__version__, OLDEST_VERSION)

    def install(self) -> None:
        stock, chosen = core.Device.memory_resource, _Chosen()

        def choose(device: Any, resource: Any) -> None:
            stock.__set__(device, resource)
            chosen.gpus.add(device.device_id)

        def resource_of(device: Any) -> Any:
            if device.device_id not in chosen.gpus:
                choose(device, _in_place_of(stock.__get__(device), device.device_id))
            return stock.__get__(device)

        resource = property(resource_of, choose, doc=stock.__doc__)
        replace(core.Device, "memory_resource", resource)
        _follow_peer_accessible_by()
        follow_peer_access()


ADAPTER = _CudaCore()
