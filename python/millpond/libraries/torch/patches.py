"""The wrappers through which the pool sees PyTorch's streams and exchanges."""

import functools
import inspect
from typing import Any

import torch

from ... import _native
from ...interop.adapter import Adapter
from ...interop.cuda_array_interface import hand_over_to_others, replace_interface
from ...interop.importing import importer, ordering_types
from ...interop.monkeypatch import Function, replace, to_undo
from ...interop.stream_tracking import note_stream
from ...memory import pausing
from .wrapping import builtin_like, uncompiled, wraps_if_present

_CUDA = 1  # c10::DeviceType
_is_overridden = torch.overrides.has_torch_function_unary
DLPACK_VERSION = (1, 0) if hasattr(torch._C, "_to_dlpack_versioned") else None  # From 2.9.
_handles: dict[tuple[int, int], int] = {}


def as_cuda_stream(stream: Any) -> Any:
    if isinstance(stream, torch.cuda.Stream):
        return stream
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=_CUDA
    )


def keep_if_pooled(stream: Any) -> int:
    """Return the handle. PyTorch never destroys its own streams, whose ids are odd."""
    key = stream.device_index, stream.stream_id
    handle = _handles.get(key)
    if handle is None:
        handle = as_cuda_stream(stream).cuda_stream
        if stream.stream_id % 2 == 1:
            _native.keep(stream.device_index, handle)
            _handles[key] = handle
    return handle


@functools.cache  # Once is enough.
def watch_streams() -> None:
    """For what the tap cannot see: streams that it does not keep, and collectives."""
    to_undo(watch_streams.cache_clear)

    def note_result(original: Function) -> Function:
        def make_stream(*args: Any, **kwargs: Any) -> Any:
            stream = original(*args, **kwargs)
            note_stream(stream.device_index, as_cuda_stream(stream).cuda_stream)
            return stream

        return make_stream

    wraps_if_present(torch.cuda.ExternalStream, "__new__")(note_result)
    wraps_if_present(torch.cuda, "get_stream_from_external")(note_result)
    wraps_if_present(getattr(torch._C, "_CUDAGreenContext", None), "Stream")(note_result)

    if torch.distributed.is_available():

        @wraps_if_present(torch.distributed.distributed_c10d, "_new_process_group_helper")
        def _(original: Function) -> Function:
            def new_process_group(*args: Any, **kwargs: Any) -> Any:
                _native.all_streams_may_stall()  # A collective may run on any stream.
                return original(*args, **kwargs)

            return new_process_group


def claim_streams(adapter: Adapter) -> None:
    """No other library can use one of PyTorch's own streams until Python reads its handle."""
    own, expose = adapter.number, _native.expose_stream
    handle_of = inspect.getattr_static(torch.cuda.Stream, "cuda_stream").__get__

    def watch(kind: type, name: str) -> None:
        stock = inspect.getattr_static(kind, name)
        read = stock.__get__

        @uncompiled
        def handle(self: Any) -> int:
            found: int = read(self)
            if importer.library != own:  # In PyTorch's own import, the producer only orders it.
                expose(found, 0)
            return found

        replace(kind, name, property(handle, doc=stock.__doc__))

    @uncompiled
    def hash_unexposed(self: Any) -> int:
        return hash((handle_of(self), self.device))

    watch(torch.cuda.Stream, "cuda_stream")
    if hasattr(torch.Stream, "native_handle"):
        watch(torch.Stream, "native_handle")
    replace(torch.cuda.Stream, "__hash__", hash_unexposed)
    _native.claim_streams("libc10_cuda.so", adapter.name)


@functools.cache  # Once is enough.
def leave_generator_state_untagged() -> None:
    """The first graph makes a generator's seed and offset on the GPU, and every graph uses them."""

    def untagged(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with pausing.tag(None):
                return original(*args, **kwargs)

        return call

    for method in "capture_begin", "register_generator_state":
        wraps_if_present(torch.cuda.CUDAGraph, method)(untagged)


def refuse_lazy_values(tensor: Any) -> None:
    """The stored bytes of such a tensor are not its values."""
    if tensor.is_conj():
        raise BufferError("Can't export tensors with the conjugate bit set: use resolve_conj()")
    if tensor.is_neg():
        raise BufferError("Can't export tensors with the negative bit set: use resolve_neg()")


def refuse_negative_strides(capsule: object) -> None:
    if _native.has_negative_stride(capsule):
        raise BufferError("PyTorch has no negative strides: copy the array first")


def order_exchanges(adapter: Adapter) -> None:
    current_handle = adapter.current_handle
    pass_on, pass_to_stream = _native.pass_on, _native.pass_to_stream
    own = adapter.number
    is_cuda_build = adapter.has_streams

    @wraps_if_present(torch.Tensor, "__dlpack__")
    def _(original: Function) -> Function:
        default_stream = inspect.signature(original).parameters["stream"].default

        def export(self: Any, *args: Any, **options: Any) -> object:
            if _is_overridden(self):  # The override comes back here.
                return original(self, *args, **options)
            refuse_lazy_values(self)
            if not (is_cuda_build and self.is_cuda):
                return original(self, *args, **options)
            stream = args[0] if args else options.get("stream", default_stream)
            if args or not (stream is None or type(stream) is int):
                capsule = original(self, *args, **options)
                return pass_to_stream(capsule, current_handle, stream, own, importer.library)
            handle = _native.stream_of_number(2, self.get_device(), stream)
            # Only PyTorch's own wait draws the consumer into a capture. Ours is cheaper.
            joins = handle != _native.PER_THREAD and torch._C._cuda_isCurrentStreamCapturing()
            options["stream"] = handle if joins else -1
            capsule = original(self, **options)
            return pass_to_stream(capsule, current_handle, stream, own, importer.library)

        return export

    plain_to_dlpack = torch.utils.dlpack.to_dlpack

    def to_dlpack(*args: Any, **kwargs: Any) -> object:
        capsule = plain_to_dlpack(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            refuse_lazy_values(args[0] if args else kwargs["data"])
        return pass_on(capsule, current_handle, None, own)

    ordered = builtin_like(plain_to_dlpack, to_dlpack, "torch.utils.dlpack", "to_dlpack")
    replace(torch, "to_dlpack", ordered)
    replace(torch.utils.dlpack, "to_dlpack", ordered)

    from_ordered_capsule = torch._C._from_dlpack

    @wraps_if_present(torch._C, "_from_dlpack")
    def _(original: Function) -> Function:
        def from_capsule(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:
                return original(*args, **kwargs)  # PyTorch's error names the mistake.
            refuse_negative_strides(args[0])
            return original(pass_on(args[0], None, current_handle, 0, own))

        return from_capsule

    if not is_cuda_build:
        return

    def take_once(array: Any) -> Any:
        """PyTorch's own way would order the streams at the export, and again at the import."""
        stream = current_handle(array.__dlpack_device__()[1]) or _native.LEGACY
        capsule = array.__dlpack__(stream=stream, max_version=DLPACK_VERSION)
        refuse_negative_strides(capsule)
        return from_ordered_capsule(capsule)

    @wraps_if_present(torch.utils.dlpack, "from_dlpack")
    def _(original: Function) -> Function:
        def from_dlpack(*args: Any, **kwargs: Any) -> Any:
            outer, importer.library = importer.library, own
            try:
                is_known = len(args) == 1 and not kwargs and type(args[0]) in ordering_types
                if is_known and torch.cuda.is_initialized():
                    return take_once(args[0])
                return original(*args, **kwargs)
            finally:
                importer.library = outer

        return from_dlpack

    replace(torch, "from_dlpack", torch.utils.dlpack.from_dlpack)
    _order_interface(adapter)


def _order_interface(adapter: Adapter) -> None:
    describe = torch.Tensor.__cuda_array_interface__.fget
    plain, strided, current_handle = torch.Tensor, torch.strided, torch._C._cuda_getCurrentRawStream
    typestrs: dict[Any, str] = {}
    hand_over = hand_over_to_others(adapter)

    @uncompiled
    def cuda_array_interface(self: Any) -> Any:
        if _is_overridden(self):  # The override comes back here.
            return describe(self)
        is_plain = type(self) is plain and self.is_cuda and not self.requires_grad
        typestr = is_plain and self.layout is strided and typestrs.get(self.dtype)
        # PyTorch's own answer takes longer than all of our ordering.
        if typestr and self.is_contiguous() and not self.is_neg():
            shape = (*self.shape,)
            address = 0 if 0 in shape else self.data_ptr()
            data = address, False
            found = {
                "typestr": typestr,
                "shape": shape,
                "strides": None,
                "data": data,
                "version": 2,
            }
        else:
            found = describe(self)
            refuse_lazy_values(self)
            address = found["data"][0]
            if is_plain and found["version"] == 2 and not self.is_complex():
                typestrs[self.dtype] = found["typestr"]
        if address:
            device = self.get_device()
            hand_over(device, address, current_handle(device))
        return found

    replace_interface(torch.Tensor, cuda_array_interface)
    for consumer in torch.as_tensor, torch.tensor:
        _native.mark_consumer(consumer)
