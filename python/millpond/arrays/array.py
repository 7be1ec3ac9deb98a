"""The Array, and the protocols through which it hands out its memory."""

import operator
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from .. import _native
from .._native import HOST, LEGACY, NO_STREAM
from ..base import devices, dtypes
from ..base.stream import OwnedHandle, Stream
from ..errors import NoInterfaceError
from ..interop import registry
from ..streams.current import as_stream, current_on, device_index, stream_on


class StreamSet(frozenset[Stream]):
    """A set of streams in which those of any library can be looked up."""

    def __contains__(self, stream: object) -> bool:
        return any(as_stream(stream, known._device) == known for known in self)


class Array(_native.RawArray):
    """Strided memory that any library can take without a copy. Strides count elements."""

    __dlpack_c_exchange_api__ = _native.EXCHANGE_TABLE

    def __init__(
        self, raw: _native.RawArray, stream: Stream | None = None, producer: Any = None
    ) -> None:
        """Use `empty` or `asarray`. `producer` orders memory that millpond does not drive."""
        super().__init__(raw)
        self._producer = producer
        self._exported_on: Stream | None = None
        self._origin: tuple[int, weakref.ref[object]] | None = None
        # Only our own: a weak reference to a stream of PyTorch outlives it, and then crashes.
        if stream is not None and isinstance(stream._owner, OwnedHandle):
            self._origin = stream.handle, weakref.ref(stream._owner)

    @property
    def dtype(self) -> str:
        return dtypes.name_of(self._type)

    @property
    def device(self) -> str:
        return devices.name_of_dl(self.__dlpack_device__())

    def safe_streams(self) -> frozenset[Stream]:
        """The streams that come after this array's making or import, and so need no wait."""
        device = self._pool_device
        if device is None:
            return StreamSet()
        return StreamSet(Stream(device, handle) for handle in self._safe_handles())

    def __repr__(self) -> str:
        return f"<millpond.Array {self.shape} of {self.dtype} on {self.device}>"

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: devices.DLDevice | None = None,
        copy: bool | None = None,
    ) -> object:
        for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
            if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TypeError(f"{name} is a pair of integers or None, not {pair!r}")
        own = self.__dlpack_device__()
        target = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        consumer = _native.stream_of_number(*target, stream)
        is_versioned = max_version is not None and max_version[0] >= 1
        if target == own and not copy:
            if self._producer is not None and consumer != NO_STREAM:
                self._producer.__dlpack__(stream=_native.number_of_stream(own[0], consumer))
            return self._capsule(is_versioned, False, consumer)

        device = devices.from_dl(target)
        if device is None or target not in (own, devices.to_dl(device)):
            raise BufferError(f"{self!r} cannot be copied to {devices.name_of_dl(target)}")
        if device == self._pool_device == HOST and not copy:  # Pinned memory is host memory.
            self._hand_over(consumer)
            return self._alias(target, self.readonly)._capsule(is_versioned, False, consumer)
        if copy is False:
            raise BufferError(f"{self!r} cannot reach {devices.name_of(device)} without a copy")
        worker = current_on(device).handle if consumer == NO_STREAM else consumer
        return self._copy(device, worker)._capsule(is_versioned, True, consumer)

    def _alias(self, device: devices.DLDevice, readonly: bool) -> _native.RawArray:
        """The same memory under other labels. It counts as ready on the legacy stream."""
        return _native.wrap(
            self.ptr, device, self._type, self.shape, self.strides, readonly, self, LEGACY
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        device = self._pool_device
        if device is None or device == HOST:
            raise AttributeError(f"{self!r} is not in CUDA memory")
        typestr = dtypes.typestr_of(self._type)
        if typestr is None:
            raise NoInterfaceError(f"the CUDA array interface cannot name {self.dtype}: use DLPack")

        # The protocol wants the named stream to live as long as the array.
        self._exported_on = self._exported_on or self._own_stream(device)
        self._hand_over(self._exported_on.handle)
        for adapter in registry.readers():  # The reader is unknown, and may ignore the stream.
            self._hand_over(adapter.current_handle(device))
        item_size = self._type[1] // 8
        is_empty = 0 in self.shape
        is_dense = is_empty or self.strides == _row_major(self.shape)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": typestr,
            "data": (0 if is_empty else self.ptr, self.readonly),
            "strides": None if is_dense else tuple(step * item_size for step in self.strides),
            "stream": self._exported_on.handle,
        }

    def _own_stream(self, device: int) -> Stream:
        if self._origin is not None and (owner := self._origin[1]()) is not None:
            return Stream(device, self._origin[0], owner)
        return Stream(device, LEGACY)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Array cannot be pickled: send it by multiprocessing, or share() it")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Without this, NumPy would make an object array of what it cannot read."""
        import numpy

        return numpy.array(memoryview(self), dtype=dtype, copy=copy or None)


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in reversed(shape):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides[:-1]))


def empty(
    shape: int | Iterable[int],
    dtype: Any = "float32",
    device: object = None,
    stream: object = None,
    *,
    own_pages: bool = False,
) -> Array:
    """Allocate a row-major array for work on `stream`, by default the device's current one.

    With `own_pages`, sharing it with another process exposes nothing else.
    """
    extents = [operator.index(n) for n in (shape if isinstance(shape, Iterable) else [shape])]
    if not all(0 <= extent < 2**63 for extent in extents):
        raise ValueError(f"the shape {tuple(extents)} has a negative or overflowing extent")
    data_type = dtypes.parse(dtype)
    follows_stream = device is None and stream is not None
    index = as_stream(stream)._device if follows_stream else device_index(device)
    chosen = stream_on(index, stream)
    try:
        return Array(
            _native.empty(index, data_type, extents, chosen.handle, bool(own_pages)), chosen
        )
    except BufferError as error:
        raise ValueError(f"cannot allocate the shape {tuple(extents)}: {error}") from None
