"""Taking arrays from one library and giving them to another, in order and without a copy."""

from typing import Any

from .. import _native
from .._native import HOST, LEGACY, NO_STREAM
from ..base import devices
from ..base.stream import Stream
from ..errors import DeviceError, PeerGoneError
from ..interop import registry
from ..interop.adapter import Adapter
from ..streams.current import current_gpu, stream_on
from . import byte_layout
from .array import Array

_DLPACK_VERSION = (1, 3)
_CAPSULE = type(_native.EXCHANGE_TABLE)


def asarray(array: Any, stream: object = None) -> Array:
    """View any library's array as an Array that is ready on `stream`, by default the current one.

    It takes DLPack producers and capsules, the CUDA array interface, and buffers.
    """
    if isinstance(array, Array):
        if (device := array._pool_device) is not None:
            array._hand_over(stream_on(device, stream).handle)
        return array
    if isinstance(array, _CAPSULE):
        return _from_capsule(array, stream, None)
    adapter = registry.for_type(type(array))
    if adapter is not None and (capsule := adapter.export(array)) is not None:
        return _from_capsule(capsule, stream, adapter)
    if hasattr(array, "__dlpack__"):
        return _from_producer(array, stream, adapter is not None and adapter.is_immutable)
    if (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_interface(array, byte_layout.of_cuda_interface(interface), stream)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(
            f"type {type(array).__name__} is not an array: it has no __dlpack__, no "
            "__cuda_array_interface__ and no buffer"
        ) from None
    user = stream_on(HOST, stream)
    return Array(byte_layout.of_buffer(view).wrap(devices.to_dl(HOST), view, user.handle), user)


def _from_capsule(capsule: object, stream: object, source: Adapter | None) -> Array:
    device = devices.from_dl(_native.device_in(capsule))
    if device is None:
        return Array(_native.take_capsule(capsule, LEGACY, False))
    user = stream_on(device, stream)
    if source is not None and device != HOST:
        _follow(user, source.current_handle(device))
    return Array(_native.take_capsule(capsule, user.handle, False), user)


def _follow(user: Stream, writer: int) -> None:
    if (writer or LEGACY) != user.handle:
        _native.hand_over(user._device, 0, writer, user.handle)


def _from_producer(producer: Any, stream: object, readonly: bool) -> Array:
    kind, index = map(int, producer.__dlpack_device__())
    device = devices.from_dl((kind, index))
    user = None
    if device is None or (device != HOST and isinstance(stream, int) and stream == NO_STREAM):
        handle = _native.stream_of_number(kind, index, stream)
    else:
        user = stream_on(device, stream)
        handle = user.handle

    # PyTorch refuses the per-thread stream, so the legacy one is put between.
    is_per_thread = user is not None and device != HOST and handle == _native.PER_THREAD
    number = _native.number_of_stream(kind, LEGACY if is_per_thread else handle)
    if device is None and stream is None:
        number = None
    try:
        capsule = producer.__dlpack__(stream=number, max_version=_DLPACK_VERSION)
    except TypeError:
        capsule = producer.__dlpack__(stream=number)
    if devices.from_dl(found := _native.device_in(capsule)) != device:
        raise BufferError(f"the capsule is on device {found}, but its producer said {kind, index}")
    if user is None:
        raw = _native.take_capsule(capsule, LEGACY, readonly)
        return Array(raw, None, producer if device is None else None)
    if is_per_thread:
        _follow(user, LEGACY)
    return Array(_native.take_capsule(capsule, handle, readonly), user)


def _from_cuda_interface(owner: Any, found: byte_layout.Description, stream: object) -> Array:
    if hasattr(owner, "__dlpack_device__"):
        device = int(owner.__dlpack_device__()[1])
    else:
        device = _native.device_of(found.address) if found.address else current_gpu()
    user = stream_on(device, stream)
    if found.stream is not None and found.address:
        _follow(user, _native.stream_of_number(devices.DL_CUDA, device, found.stream))
    return Array(found.wrap(devices.to_dl(device), owner, user.handle), user)


def convert(array: Any, library: str, *, copy: bool = False) -> Any:
    """Give an array to "torch", "cupy", "numpy", "jax" or "numba", ready on its current stream.

    The memory is shared, unless `copy` is set; then it may also move between host and GPU.
    """
    if library not in registry.partners:
        raise ValueError(f"{library!r} is not a library to convert to: {registry.partners}")
    target = registry.imported(library)
    source = registry.for_type(type(array))
    if target.has_streams and source is not None and source.has_streams and not copy:
        capsule = source.export(array)
        if capsule is not None and _native.is_aligned(capsule):
            # Only an installed adapter tells which streams of others its library takes.
            recipient = target.number if registry.is_installed(library) else 0
            writer, reader = source.current_handle, target.current_handle
            try:
                capsule = _native.pass_on(capsule, writer, reader, 0, recipient, False)
                return target.from_capsule(capsule)
            except _REFUSALS:
                pass  # The way below fails too, and can describe the array.
    return _convert_by_array(array, target, copy)


# What libraries raise for a type, a device or a layout that they lack.
_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)


def _convert_by_array(array: Any, target: Adapter, copy: bool) -> Any:
    view = array if isinstance(array, Array) else asarray(array)
    home = view._pool_device
    device = home
    if home == HOST and not target.takes_host_memory:
        device = current_gpu()
    elif home != HOST and not target.takes_gpu_memory:
        device = HOST
    if copy:
        if device is None:
            raise BufferError(f"{view!r} cannot be copied by millpond")
        stream = target.current_handle(device) if device != HOST else LEGACY
        view = Array(view._copy(device, stream))
    elif device != home:
        raise BufferError(f"{target.name} cannot take {view!r} without a copy: pass copy=True")
    if view.ptr % (alignment := target.alignment(view)) and 0 not in view.shape:
        raise BufferError(
            f"{target.name} cannot take {view!r}, whose address is not a multiple of {alignment}: "
            "pass copy=True"
        )
    try:
        return target.from_array(view)
    except (DeviceError, PeerGoneError):
        raise
    except _REFUSALS as error:
        raise BufferError(f"{target.name} cannot take {view!r}: {error}") from error
