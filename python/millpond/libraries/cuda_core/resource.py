"""The pool as a memory resource of cuda.core."""

from typing import Any

from cuda import core

from ... import _native
from ...errors import OutOfMemoryError
from ...interop.versions import require_version
from ...streams.current import device_index, stream_on

OLDEST_VERSION = (1, 2)  # The first whose `Buffer.from_handle` takes a stream.


class MemoryResource(core.MemoryResource):  # type: ignore[misc]
    is_device_accessible = True
    is_host_accessible = False

    def __init__(self, device: object = "cuda") -> None:
        require_version("cuda-core", core.__version__, OLDEST_VERSION)
        self._gpu = device_index(getattr(device, "device_id", device))

    @property
    def device_id(self) -> int:
        return self._gpu

    def allocate(self, size: int, stream: Any = None) -> Any:
        try:
            address = _native.allocate(self._gpu, size, self._handle(stream), "cuda.core")
        except OutOfMemoryError as error:
            from cuda.core._utils.cuda_utils import CUDAError

            raise CUDAError(f"CUDA_ERROR_OUT_OF_MEMORY: {error}") from None
        try:
            return core.Buffer.from_handle(address, size, mr=self, stream=stream)
        except BaseException:
            _native.free(address)
            raise

    def deallocate(self, ptr: Any, size: int, stream: Any = None) -> None:
        _native.free_exported(self._gpu, int(ptr), self._handle(stream))

    def _handle(self, stream: Any) -> int:
        if stream is None:
            return _native.LEGACY
        stream = getattr(stream, "stream", stream)  # A graph builder has one.
        return stream_on(self._gpu, stream).handle
