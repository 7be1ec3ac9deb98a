"""Reading arrays that are described in bytes: the CUDA array interface, and buffers."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from .. import _native
from ..base import devices, dtypes


@dataclasses.dataclass(frozen=True)
class Description:
    address: int
    shape: Sequence[int]
    byte_strides: Sequence[int] | None
    dtype: dtypes.DataType
    readonly: bool
    stream: int | None = None

    def wrap(self, device: devices.DLDevice, owner: object, stream: int) -> _native.RawArray:
        strides = None if self.byte_strides is None else self._in_elements(self.byte_strides)
        return _native.wrap(
            self.address, device, self.dtype, self.shape, strides, self.readonly, owner, stream
        )

    def _in_elements(self, byte_strides: Sequence[int]) -> list[int]:
        item_size = self.dtype[1] // 8
        if 0 not in self.shape and any(
            step % item_size and extent > 1
            for step, extent in zip(byte_strides, self.shape, strict=False)
        ):
            raise BufferError(
                f"the strides {tuple(byte_strides)} are not whole elements of {item_size} bytes"
            )
        return [step // item_size for step in byte_strides]


def of_buffer(view: memoryview) -> Description:
    if view.suboffsets:
        raise BufferError("a buffer of pointers to rows cannot be represented")
    return Description(
        _native.address_of_view(view),
        view.shape or (),
        view.strides,
        dtypes.from_buffer_format(view.format, view.itemsize),
        view.readonly,
    )


def of_cuda_interface(interface: object) -> Description:
    if not isinstance(interface, Mapping):
        raise _malformed(f"it is a {type(interface).__name__}, not a dictionary")
    for key in ("shape", "typestr", "data", "version"):
        if key not in interface:
            raise _malformed(f"it has no {key!r}")
    if not isinstance(version := interface["version"], Integral) or version not in (0, 1, 2, 3):
        raise _malformed(f"its version is {version!r}, and millpond reads up to 3")
    if interface.get("mask") is not None:
        raise BufferError("an array with a mask cannot be represented")
    if not isinstance(interface["typestr"], str):
        raise _malformed(f"its 'typestr' is {interface['typestr']!r}, not a string")

    shape = _integers("shape", interface["shape"])
    strides = interface.get("strides")
    data = interface["data"]
    if not isinstance(data, tuple | list) or len(data) != 2 or not _is_flag(data[1]):
        raise _malformed(f"its 'data' is {data!r}, not a pair of an address and a read-only flag")
    # Producers have sent None, and stale addresses, for arrays with no elements.
    (address,) = [0] if 0 in shape else _integers("data", data[:1])
    if address < 0:
        raise _malformed(f"the address in its 'data' is {address}")
    return Description(
        address,
        shape,
        None if strides is None else _integers("strides", strides),
        dtypes.from_typestr(interface["typestr"]),
        bool(data[1]),
        _stream(interface.get("stream")),
    )


def _is_flag(value: object) -> bool:
    return getattr(value, "shape", ()) == () and value in (True, False, None)


def _stream(number: object) -> int | None:
    if number is None:
        return None
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"the 'stream' of __cuda_array_interface__ is {number!r}, not an int")
    if number <= 0:
        raise ValueError(
            f"the 'stream' of __cuda_array_interface__ cannot be {number}: the legacy stream is 1"
        )
    return number


def _integers(key: str, values: Any) -> list[int]:
    try:
        integers = [operator.index(value) for value in values]
    except TypeError:
        raise _malformed(f"its {key!r} must hold integers, not {values!r}") from None
    if any(abs(value) >= 2**63 for value in integers):
        raise _malformed(f"its {key!r} overflows 64 bits")
    return integers


def _malformed(fault: str) -> BufferError:
    return BufferError(f"not a valid __cuda_array_interface__: {fault}")
