"""The wrappers through which the pool sees CuPy's streams and exchanges."""

import contextlib
from pathlib import Path
from typing import Any

import cupy
from cupy_backends.cuda.api import runtime

from ... import _native
from ...arrays import byte_layout
from ...base import dtypes, import_hook
from ...errors import DeviceError
from ...interop.adapter import Adapter
from ...interop.cuda_array_interface import replace_interface
from ...interop.importing import importer, ordering_types
from ...interop.monkeypatch import Function, replace, to_undo, wraps
from ...interop.registry import readers
from ...interop.stream_tracking import announced_capture, note_stream

_export = cupy.ndarray.__dlpack__
_NCCL = "cupy_backends.cuda.libs.nccl"


def watch_streams(adapter: Adapter) -> None:
    """For what the tap cannot see: who knows a stream, streams not kept, and host functions."""
    base, own = cupy.cuda.stream._BaseStream, adapter.number
    _native.claim_streams(Path(runtime.__file__).name, adapter.name)

    @wraps(cupy.cuda.ExternalStream, "__init__")
    def _(original: Function) -> Function:
        def wrap_handle(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _native.expose_stream(self.ptr, own)

        return wrap_handle

    def note_current(original: Function) -> Function:
        def switch(self: Any, *args: Any) -> Any:
            result = original(self, *args)
            note_stream(_device_of(self), self.ptr, own)
            return result

        return switch

    def note_host_function(original: Function) -> Function:
        def launch(self: Any, *args: Any, **kwargs: Any) -> None:
            if _native.is_kept(device := _device_of(self), self.ptr):
                _native.may_stall(device, self.ptr)
            else:
                _native.all_streams_may_stall()
            original(self, *args, **kwargs)

        return launch

    for name in ("__enter__", "use"):
        wraps(base, name)(note_current)
    for name in ("launch_host_func", "add_callback"):
        wraps(base, name)(note_host_function)

    import_hook.after_import(_NCCL, _native.all_streams_may_stall)


def announce_captures() -> None:
    """Where the tap is not in force, a context-wide event would ruin them."""
    base = cupy.cuda.stream._BaseStream

    @wraps(base, "begin_capture")
    def _(original: Function) -> Function:
        def begin_capture(self: Any, *args: Any, **kwargs: Any) -> None:
            is_seen = _native.tap_info()[0] == "in force"
            announcement = None if is_seen else announced_capture(_device_of(self))
            try:
                original(self, *args, **kwargs)
                self._millpond_capture = announcement
            finally:
                del announcement  # A traceback would keep it.

        return begin_capture

    @wraps(base, "end_capture")
    def _(original: Function) -> Function:
        def end_capture(self: Any) -> Any:
            try:
                return original(self)
            finally:
                self._millpond_capture = None

        return end_capture


def follow_peer_access() -> None:
    """CuPy enables it unseen, whenever a kernel's argument lies on another GPU.

    The pool lets in the GPUs that have allocated. So here are those that are only made current.
    """
    gpus: set[int] = set()

    def meet(gpu: int) -> None:
        for other in {*gpus, *filter(_native.held, _native.devices_in_use())} - {gpu, _native.HOST}:
            for owner, user in ((gpu, other), (other, gpu)):
                if runtime.deviceCanAccessPeer(user, owner):
                    with contextlib.suppress(DeviceError):  # The program may never need it.
                        _native.allow_peer(owner, user)
        gpus.add(gpu)

    def then_meet(original: Function) -> Function:
        def switch(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if (gpu := runtime.getDevice()) not in gpus:
                meet(gpu)
            return result

        return switch

    for name in ("__enter__", "__exit__", "use"):
        wraps(cupy.cuda.Device, name)(then_meet)
    wraps(runtime, "setDevice")(then_meet)

    @wraps(runtime, "deviceEnablePeerAccess")
    def _(original: Function) -> Function:
        def enable(peerDevice: int) -> None:
            original(peerDevice)
            _native.allow_peer(peerDevice, runtime.getDevice())

        return enable


def _device_of(stream: Any) -> int:
    return int(stream.device_id if stream.device_id >= 0 else cupy.cuda.runtime.getDevice())


def _misreports_strides(array: Any) -> bool:
    """CuPy divides strides by the item size as unsigned numbers, and drops the remainder."""
    return any(step < 0 or step % array.itemsize for step in array.strides)


def unordered_capsule(array: Any, is_versioned: bool) -> object:
    if array._c_contiguous or not _misreports_strides(array):
        return _export(array, stream=-1, max_version=(1, 0) if is_versioned else None)
    found = byte_layout.Description(
        array.data.ptr, array.shape, array.strides, dtypes.parse(array.dtype), False
    )
    stream = cupy.cuda.get_current_stream(array.data.device_id).ptr
    raw = found.wrap(array.__dlpack_device__(), array, stream)
    return raw._capsule(is_versioned, False, _native.NO_STREAM)


def order_exchanges(adapter: Adapter) -> None:
    current_handle = adapter.current_handle
    pass_on, pass_to_stream = _native.pass_on, _native.pass_to_stream
    own = adapter.number
    get_current_stream = cupy.cuda.get_current_stream

    @wraps(cupy.ndarray, "__dlpack__")
    def _(original: Function) -> Function:
        def export(
            self: Any,
            *,
            stream: Any = None,
            max_version: Any = None,
            dl_device: Any = None,
            copy: Any = None,
        ) -> object:
            # Only CuPy's own wait draws the consumer into a capture. Ours is cheaper.
            stream = int(stream) if isinstance(stream, int) else stream
            is_usual = stream is None or (type(stream) is int and (stream > 0 or stream == -1))
            is_capturing = (current := get_current_stream()).ptr and current.is_capturing()
            own_wait = -1 if is_usual and not is_capturing else stream  # CuPy vets odd values.
            capsule = original(
                self, stream=own_wait, max_version=max_version, dl_device=dl_device, copy=copy
            )
            if not self._c_contiguous and _misreports_strides(self):
                is_in_place = _native.device_in(capsule) == self.__dlpack_device__()
                if is_in_place:
                    capsule = unordered_capsule(self, bool(max_version and max_version[0] >= 1))
            return pass_to_stream(capsule, current_handle, stream, 0, importer.library)

        return export

    ordering_types.add(cupy.ndarray)
    to_undo(lambda: ordering_types.discard(cupy.ndarray))

    @wraps(cupy.ndarray, "toDlpack")
    def _(original: Function) -> Function:
        def to_dlpack(self: Any) -> object:
            capsule = original(self)
            if _misreports_strides(self):
                capsule = unordered_capsule(self, False)
            return pass_on(capsule, current_handle, None)

        return to_dlpack

    def order_import(original: Function) -> Function:
        def from_dlpack(*args: Any, **kwargs: Any) -> Any:
            # The two functions name their argument differently.
            for key in kwargs:
                kwargs[key] = pass_on(kwargs[key], None, current_handle, 0, own)
            if args:
                args = pass_on(args[0], None, current_handle, 0, own), *args[1:]
            outer, importer.library = importer.library, own
            try:
                return original(*args, **kwargs)
            finally:
                importer.library = outer

        return from_dlpack

    for name in ("from_dlpack", "fromDlpack"):
        wraps(cupy._core.dlpack, name)(order_import)
        for alias in (cupy._core, cupy):
            replace(alias, name, getattr(cupy._core.dlpack, name))

    stock = cupy.ndarray.__cuda_array_interface__
    getter = _native.cupy_interface(stock, get_current_stream, adapter, readers)
    replace_interface(cupy.ndarray, getter)
    consumer = _native.as_consumer(cupy._core.array)
    replace(cupy._core, "array", _native.as_builtin(consumer, "cupy._core", "array", ""))
