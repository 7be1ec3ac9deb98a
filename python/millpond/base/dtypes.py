"""Data types: by name, as DLPack has them, and as the array interfaces spell them."""

import re
import sys
from typing import Any

DataType = tuple[int, int, int]  # DLPack's code, bits and lanes

_INT, _UINT, _FLOAT, _HANDLE, _BFLOAT, _COMPLEX, _BOOL = range(7)
_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
_FAMILIES = {
    _INT: ("int", (1, 2, 4, 8, 16, 32, 64)),
    _UINT: ("uint", (1, 2, 4, 8, 16, 32, 64)),
    _FLOAT: ("float", (16, 32, 64, 128)),
    _HANDLE: ("handle", (64,)),
    _BFLOAT: ("bfloat", (16,)),
    _COMPLEX: ("complex", (32, 64, 128)),
}
_SCALARS = {
    **{f"{stem}{bits}": (code, bits) for code, (stem, all_) in _FAMILIES.items() for bits in all_},
    "bool": (_BOOL, 8),
    **{f"float8_{name}": (code, 8) for code, name in enumerate(_FLOAT8, start=7)},
    "float6_e2m3fn": (15, 6),
    "float6_e3m2fn": (16, 6),
    "float4_e2m1fn": (17, 4),
}
_NAMES = {scalar: name for name, scalar in _SCALARS.items()}
_BUILT_IN = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}

# Kind letters of the array interface, with the sizes in bytes that mean the same in DLPack.
_KINDS = {
    "b": (_BOOL, (1,)),
    "i": (_INT, (1, 2, 4, 8)),
    "u": (_UINT, (1, 2, 4, 8)),
    "f": (_FLOAT, (2, 4, 8)),
    "c": (_COMPLEX, (8, 16)),
}
_KIND_OF_FORMAT = {
    **dict.fromkeys("bhilqn", "i"),
    **dict.fromkeys("BHILQNc", "u"),
    **dict.fromkeys("efd", "f"),
    **dict.fromkeys(["Zf", "Zd"], "c"),
    "?": "b",
}
_NATIVE_ORDER = "<" if sys.byteorder == "little" else ">"


def parse(dtype: Any) -> DataType:
    """Read a name, a Python number type, or a data type of NumPy, CuPy or PyTorch."""
    name = _BUILT_IN.get(dtype, dtype.__name__) if isinstance(dtype, type) else str(dtype)
    match = re.fullmatch(r"(?:torch\.)?(\w+?)(?:_x([1-9][0-9]{0,3}))?_?", name)
    if match is None or match[1] not in _SCALARS:
        raise TypeError(f"{dtype!r} is not a data type that DLPack can name, such as 'float32'")
    return (*_SCALARS[match[1]], int(match[2] or 1))


def name_of(dtype: DataType) -> str:
    code, bits, lanes = dtype
    name = _NAMES.get((code, bits), f"code{code}_bits{bits}")
    return name if lanes == 1 else f"{name}_x{lanes}"


def typestr_of(dtype: DataType) -> str | None:
    """None for a type that the array interface cannot name, such as bfloat16."""
    code, bits, lanes = dtype
    for kind, (known_code, sizes) in _KINDS.items():
        if code == known_code and lanes == 1 and bits / 8 in sizes:
            return f"{'|' if bits == 8 else _NATIVE_ORDER}{kind}{bits // 8}"
    return None


def from_typestr(typestr: str) -> DataType:
    match = re.fullmatch(r"([<>|=])([biufc])([0-9]{1,2})", typestr)
    if match is None or int(match[3]) not in _KINDS[match[2]][1]:
        raise BufferError(f"elements of type {typestr!r} cannot be represented in DLPack")
    size = int(match[3])
    if size > 1 and match[1] not in (_NATIVE_ORDER, "=", "|"):
        raise BufferError(f"elements of type {typestr!r} are not in this machine's byte order")
    return _KINDS[match[2]][0], 8 * size, 1


def from_buffer_format(text: str, item_size: int) -> DataType:
    kind = _KIND_OF_FORMAT.get(text.lstrip("@=<>!"))
    if kind is None:
        raise BufferError(f"elements of buffer format {text!r} cannot be represented in DLPack")
    order = {"<": "<", ">": ">", "!": ">"}.get(text[0], "=")
    return from_typestr(f"{order}{kind}{item_size}")
