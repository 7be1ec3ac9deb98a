"""The wrappers through which the pool sees CuPy's streams and exchanges."""

import sys
from typing import Any

import cupy

from .. import _native, descriptions, dtypes, import_hook
from .base import Adapter
from .patching import CurrentStreams, Function, announced_capture, lend_to_others, wraps

_export = cupy.ndarray.__dlpack__
_NCCL = "cupy_backends.cuda.libs.nccl"


def watch_streams() -> None:
    base = cupy.cuda.stream._BaseStream
    current = CurrentStreams()

    @wraps(cupy.cuda.Stream, "__init__")
    def _(original: Function) -> Function:
        def create(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if self.ptr > _native.PER_THREAD:
                _native.keep(self.device_id, self.ptr)
                self._millpond_keeps = True

        return create

    @wraps(cupy.cuda.Stream, "__del__")
    def _(original: Function) -> Function:
        let_go = _native.let_go  # Globals may be gone at exit.

        def destroy(self: Any) -> None:
            if self.__dict__.pop("_millpond_keeps", False):
                let_go(self.device_id, self.ptr)
            original(self)

        return destroy

    def note_current(original: Function) -> Function:
        def switch(self: Any, *args: Any) -> Any:
            result = original(self, *args)
            device = _device_of(self)
            current.note(device, cupy.cuda.get_current_stream(device).ptr)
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

    for name in ("__enter__", "__exit__", "use"):
        wraps(base, name)(note_current)
    for name in ("launch_host_func", "add_callback"):
        wraps(base, name)(note_host_function)

    @wraps(base, "begin_capture")
    def _(original: Function) -> Function:
        def begin_capture(self: Any, *args: Any, **kwargs: Any) -> None:
            announcement = announced_capture(_device_of(self))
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

    if _NCCL in sys.modules:
        _native.all_streams_may_stall()
    else:
        import_hook.after_import(_NCCL, _native.all_streams_may_stall)


def _device_of(stream: Any) -> int:
    return int(stream.device_id if stream.device_id >= 0 else cupy.cuda.runtime.getDevice())


def _misreports_strides(array: Any) -> bool:
    """CuPy divides strides by the item size as unsigned numbers, and drops the remainder."""
    return any(step < 0 or step % array.itemsize for step in array.strides)


def unordered_capsule(array: Any, is_versioned: bool) -> object:
    if array._c_contiguous or not _misreports_strides(array):
        return _export(array, stream=-1, max_version=(1, 0) if is_versioned else None)
    found = descriptions.Description(
        array.data.ptr, array.shape, array.strides, dtypes.parse(array.dtype), False
    )
    stream = cupy.cuda.get_current_stream(array.data.device_id).ptr
    raw = found.wrap(array.__dlpack_device__(), array, stream)
    return raw._capsule(is_versioned, False, _native.NO_STREAM)


def order_exchanges(adapter: Adapter) -> None:
    current_handle = adapter.current_handle
    pass_on, pass_to_stream = _native.pass_on, _native.pass_to_stream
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
            own_wait = 0 if stream == 0 else -1  # It warns of 0.
            if (current := get_current_stream()).ptr and current.is_capturing():
                own_wait = _native.stream_of_number(2, self.data.device_id, stream)
            capsule = original(
                self, stream=own_wait, max_version=max_version, dl_device=dl_device, copy=copy
            )
            if not self._c_contiguous and _misreports_strides(self):
                is_in_place = _native.device_in(capsule) == self.__dlpack_device__()
                if is_in_place:
                    capsule = unordered_capsule(self, bool(max_version and max_version[0] >= 1))
            return pass_to_stream(capsule, current_handle, stream)

        return export

    @wraps(cupy.ndarray, "toDlpack")
    def _(original: Function) -> Function:
        def to_dlpack(self: Any) -> object:
            capsule = original(self)
            if _misreports_strides(self):
                capsule = unordered_capsule(self, False)
            return pass_on(capsule, current_handle, None)

        return to_dlpack

    def order_capsule(original: Function) -> Function:
        def from_dlpack(array: Any, **options: Any) -> Any:
            return original(pass_on(array, None, current_handle), **options)

        return from_dlpack

    wraps(cupy, "from_dlpack")(order_capsule)
    wraps(cupy, "fromDlpack")(order_capsule)

    describe = cupy.ndarray.__cuda_array_interface__.__get__

    def cuda_array_interface(self: Any) -> Any:
        interface = describe(self)
        if address := interface["data"][0]:
            device = self.data.device_id
            lend_to_others(adapter, device, address, current_handle(device))
        return interface

    cupy.ndarray.__cuda_array_interface__ = property(cuda_array_interface)
