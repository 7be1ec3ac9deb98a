"""PyTorch's arrays and streams."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ... import _native
from ..._native import HOST, LEGACY
from ...base.stream import OwnedHandle, Stream
from ...interop.adapter import Adapter
from ...interop.versions import require_version
from ...memory import inspectors
from . import allocator, late, patches, sharing, wrapping
from .inspector import Inspector

_OLDEST = 2, 7
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_from_dlpack = torch._C._from_dlpack


class _Torch(Adapter):
    name = "torch"
    array_types = (torch.Tensor,)
    interface_names_stream = False
    reports_handles = True
    has_streams = torch.version.cuda is not None

    def prepare(self) -> None:
        require_version("torch", torch.__version__, _OLDEST)
        if self.has_streams:
            allocator.prepare()
            self.late_start = late.prepare() if torch.cuda.is_initialized() else None

    def install(self) -> None:
        wrapping.hide_package_from_dynamo()
        patches.order_exchanges(self)
        if self.has_streams:
            patches.watch_streams()
            patches.claim_streams(self)
            sharing.share_storages()
            if self.late_start:
                late.catch_up(self.late_start.gpus)
            allocator.install()  # Last, since it cannot be undone.
        inspectors.add(Inspector(allocator.shim))

    def tagging(self) -> AbstractContextManager[object]:
        if allocator.shim is not None:
            allocator.shim.millpond_torch_expect_tags()
        patches.leave_generator_state_untagged()
        scope: AbstractContextManager[object] = torch.autograd.set_multithreading_enabled(False)
        return scope

    def export(self, array: Any) -> object | None:
        if array.requires_grad:
            raise BufferError("a tensor that requires grad cannot be shared: use tensor.detach()")
        patches.refuse_lazy_values(array)
        is_driven = array.is_cpu or (array.is_cuda and self.has_streams)
        if _TABLE is None or type(array) not in _PLAIN or not is_driven:
            return None
        if array.layout is not torch.strided or array.is_nested or array.is_quantized:
            raise BufferError("a sparse, nested or quantized tensor cannot be shared")
        return _native.capsule_from_table(_TABLE, array)

    def from_capsule(self, capsule: object) -> Any:
        patches.refuse_negative_strides(capsule)
        return _from_dlpack(capsule)

    def from_array(self, array: Any) -> Any:
        device = array._pool_device
        if device is None:
            return torch.from_dlpack(array)
        version = patches.DLPACK_VERSION
        if device == HOST:
            return self.from_capsule(array.__dlpack__(max_version=version, dl_device=(1, 0)))
        stream = self.current_handle(device)
        return self.from_capsule(array._capsule(version is not None, False, stream))

    def locate(self, array: Any) -> tuple[int, int | None]:
        device = array.get_device() if array.is_cuda else HOST if array.is_cpu else None
        is_plain = array.layout is torch.strided
        return array.untyped_storage().data_ptr() if is_plain else 0, device

    def owner_of(self, array: Any) -> object:
        return array if array._base is None else array._base

    def record_itself(self, array: Any, stream: Stream) -> bool:
        is_someone_elses = allocator.is_installed and array.layout is torch.strided
        if is_someone_elses or not array.is_cuda or stream._device == HOST:
            return False
        array.record_stream(_torch_stream(stream))
        return True

    def current_gpu(self) -> int | None:
        return torch._C._cuda_getDevice() if torch.cuda.is_initialized() else None

    def current_handle(self, device: int) -> int:
        try:
            handle: int = torch._C._cuda_getCurrentRawStream(device)
        except (RuntimeError, AttributeError):  # No such GPU, which the pool will say in its turn.
            return LEGACY
        return handle

    def current_stream(self, device: int) -> object:
        return torch.cuda.current_stream(device)

    def describe_stream(self, stream: Any) -> tuple[int | None, int] | None:
        kind = stream.device.type if isinstance(stream, torch.Stream) else None
        if kind == "cpu" or isinstance(stream, torch.cpu.Stream):
            return HOST, LEGACY
        if kind != "cuda":
            return None
        return stream.device_index, patches.keep_if_pooled(stream)

    def using(self, stream: Stream) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = torch.cuda.stream(_torch_stream(stream))
        return scope


def _torch_stream(stream: Stream) -> Any:
    owner: Any = stream._owner
    if isinstance(owner, torch.Stream):
        return patches.as_cuda_stream(owner)
    if stream.handle == LEGACY:
        return torch.cuda.default_stream(stream._device)
    if isinstance(owner, OwnedHandle):
        owner.is_known_to_torch = True
    return torch.cuda.ExternalStream(stream.handle, stream._device)


ADAPTER = _Torch()
