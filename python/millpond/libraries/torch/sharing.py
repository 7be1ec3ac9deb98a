"""torch.multiprocessing for tensors in the pool's memory.

PyTorch sends a CUDA storage as eight plain values. Ours are such that PyTorch's own allocator opens
them too. A receiver that has millpond finds more in two of them, and takes a faster route.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ...interop.monkeypatch import Function, replace
from . import allocator
from .wrapping import wraps_if_present

_Storage = torch.UntypedStorage
_Stock = torch._C.StorageBase
_MINOR = int(torch.__version__.split(".")[1])
_from_dlpack = torch._C._from_dlpack
_NEEDS_SHIM = (
    "PyTorch's pluggable allocator, to which millpond has fallen back, cannot open a tensor of "
    "another allocator. Install millpond in the sender too, or leave it out of this process"
)


class _ShimExports:
    """The shim ties an export to a storage's memory."""

    def __init__(self, shim: ctypes.CDLL) -> None:
        # These calls keep the GIL, which guards the storage.
        address = ctypes.c_void_p
        self._find = ctypes.PYFUNCTYPE(address, address)(("millpond_torch_export_of", shim))
        self._attach = ctypes.PYFUNCTYPE(None, address, address)(
            ("millpond_torch_attach_export", shim)
        )

    def send(self, storage: Any, device: int, size: int, stream: int) -> tuple[Any, ...] | None:
        address = storage.data_ptr()  # It also gives a copy-on-write storage memory of its own.
        if not (export := self._find(storage._cdata)):
            if not (export := _native.create_export(device, address, size, _MINOR)):
                return None
            self._attach(storage._cdata, export)
        return _native.send_export(export, size, stream, None)


class _Export:
    def __init__(self, memory: tuple[int, int], export: int) -> None:
        self.memory, self.export = memory, export

    def __del__(self, drop: Any = _native.drop_export) -> None:
        drop(self.export)


class _AttributeExports:
    """Without the shim, an export is an attribute of its storage, and each send keeps that."""

    def send(self, storage: Any, device: int, size: int, stream: int) -> tuple[Any, ...] | None:
        memory = storage.data_ptr(), size
        known: _Export | None = getattr(storage, "_millpond_export", None)
        if known is None or known.memory != memory:
            if not (export := _native.create_export(device, *memory, _MINOR)):
                return None
            known = storage._millpond_export = _Export(memory, export)
        return _native.send_export(known.export, size, stream, storage)


@functools.cache
def _stream_getter() -> int:
    """A C function for the current stream, since a tensor may be dropped on any thread."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cuda.so"))
    return ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0


def share_storages() -> None:
    shim = allocator.shim
    exports = _AttributeExports() if shim is None else _ShimExports(shim)

    def share(storage: Any) -> tuple[Any, ...]:
        place = storage.device
        if place.type == "cuda":
            device, size = place.index, storage.nbytes()
            if size == 0:
                return device, None, 0, 0, None, 0, None, None
            stream = torch._C._cuda_getCurrentRawStream(device)
            if fields := exports.send(storage, device, size, stream):
                return device, *fields
        return tuple(_Stock._share_cuda_(storage))

    def is_ours(counter: object) -> bool:
        return isinstance(counter, bytes) and _native.is_send(counter)

    def open_shared(*fields: Any) -> Any:
        if len(fields) != 8 or not is_ours(fields[4]):
            if shim is None:
                raise RuntimeError(_NEEDS_SHIM)
            return _Stock._new_shared_cuda(*fields)
        _, handle, size, offset, counter, *_ = fields
        array = _native.open_send(handle, size, offset, counter, _stream_getter())
        return _from_dlpack(array._capsule(False, False, _native.NO_STREAM)).untyped_storage()

    def release_counter(*fields: Any) -> None:
        """The receiver has that storage already, but must still wait for the newer writes."""
        if len(fields) == 2 and is_ours(fields[0]):
            _native.skip_send(fields[0], _stream_getter())
        else:
            _Stock._release_ipc_counter_cuda(*fields)

    replace(_Storage, "_share_cuda_", share)
    replace(_Storage, "_new_shared_cuda", staticmethod(open_shared))
    replace(_Storage, "_release_ipc_counter_cuda", staticmethod(release_counter))

    @wraps_if_present(torch._C, "_cuda_ipc_collect")
    def _(original: Function) -> Function:
        def ipc_collect() -> Any:
            _native.collect_exports()
            return original()

        return ipc_collect
