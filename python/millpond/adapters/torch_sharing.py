"""torch.multiprocessing over millpond's handles.

PyTorch sends a CUDA storage as eight values, which other programs take apart, so their shape stays.
The handle takes the place of the reference counter's name. Unpickling it prepares the receiver,
which therefore needs no `install()`.
"""

from typing import Any

import torch

from ..exchange import convert
from ..sharing import Handle, share
from . import torch_patches

_Storage = torch.UntypedStorage


class _Sent(bytes):
    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return _arrive, (bytes(self),)


def _arrive(data: bytes) -> _Sent:
    torch_patches.watch_streams()  # The storage goes back only when all of them are done with it.
    _Storage._new_shared_cuda = staticmethod(_open)
    _Storage._release_ipc_counter_cuda = staticmethod(_open_again)
    return _Sent(data)


def share_storages() -> None:
    _Storage._share_cuda_ = _share
    _arrive(b"")


def _share(storage: Any) -> tuple[Any, ...]:
    if storage.device.type != "cuda":
        return tuple(torch._C.StorageBase._share_cuda_(storage))
    size = storage.nbytes()
    if size == 0:
        return storage.device.index, None, 0, 0, None, 0, None, None
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    handle = bytes(share(whole, copy=False))
    # The receiver caches storages by this. It cannot recur while a receiver holds the storage.
    sender = handle[8:24].hex()
    identity = f"{sender} {storage._cdata} {storage.data_ptr()} {size}".encode()
    return storage.device.index, identity, size, 0, _Sent(handle), 0, b"", False


def _is_ours(counter: object) -> bool:
    return isinstance(counter, bytes) and counter.startswith(b"mpnd")


def _open(*fields: Any) -> Any:
    if not _is_ours(counter := fields[4]):
        return torch._C.StorageBase._new_shared_cuda(*fields)
    return convert(Handle(counter).open(), "torch").untyped_storage()


def _open_again(counter: bytes, offset: int) -> None:
    """The receiver has that storage already, but must still wait for the newer writes."""
    if _is_ours(counter):
        convert(Handle(counter).open(), "torch")
    else:
        torch._C.StorageBase._release_ipc_counter_cuda(counter, offset)
