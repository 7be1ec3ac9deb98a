"""The pool as a memory resource of RMM."""

from typing import Any

import rmm

from ... import _native
from ...interop.versions import require_version
from ...streams.current import device_index

OLDEST_VERSION = (25, 12)  # Its streams are the first to have `__cuda_stream__`.


def memory_resource(device: object = "cuda") -> Any:
    """A resource for `rmm.mr.set_per_device_resource`. It takes the GIL at each call."""
    require_version("rmm", rmm.__version__, OLDEST_VERSION)
    gpu = device_index(device)

    def allocate(size: int, stream: Any) -> int:
        return _native.allocate(gpu, size, stream.__cuda_stream__()[1], "rmm")

    def free(address: int, _size: int, stream: Any) -> None:
        _native.free_exported(gpu, address, stream.__cuda_stream__()[1])

    return rmm.mr.CallbackMemoryResource(allocate, free)
