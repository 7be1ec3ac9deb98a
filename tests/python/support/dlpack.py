"""DLPack's structures in ctypes: a producer that says what a test tells it to, and a reader."""

import ctypes as c
from typing import ClassVar

CPU, CUDA, PINNED, ROCM = 1, 2, 3, 10
READ_ONLY, IS_COPIED = 1, 2


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Managed(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


def _api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


_new = _api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
pointer_in = _api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
name_of = _api("PyCapsule_GetName", c.c_char_p, c.py_object)
rename = _api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
_NAMES = {Managed: b"dltensor", Versioned: b"dltensor_versioned"}
_USED = b"used_dltensor_versioned"


def contents(capsule):
    kind = Versioned if name_of(capsule) == _NAMES[Versioned] else Managed
    managed = kind.from_address(pointer_in(capsule, _NAMES[kind]))
    managed.capsule = capsule
    return managed


def consume(capsule):
    """Take over a versioned capsule, whose deleter the caller must then call."""
    managed = contents(capsule)
    rename(capsule, _USED)
    return managed


def _extents(values):
    return None if values is None else (c.c_int64 * len(values))(*values)


class Producer:
    """Exports the doubles 0, 1, 2... under any description."""

    _immortal: ClassVar[list] = []  # A deleter may run long after its test.

    def __init__(self, shape=(2, 3), strides=None, device=(CPU, 0), version=(1, 0), **fields):
        self._immortal.append(self)
        self.values = (c.c_double * 64)(*range(64))
        self.device, self.streams, self.deletions = device, [], 0
        self.managed = Versioned(version=version) if version else Managed()
        self.managed.deleter = Deleter(self._delete)
        self.managed.tensor = Tensor(
            **{
                "data": c.addressof(self.values),
                "device": device,
                "ndim": len(shape or ()),
                "code": 2,
                "bits": 64,
                "lanes": 1,
                "shape": _extents(shape),
                "strides": _extents(strides),
                **fields,
            }
        )

    def _delete(self, _managed):
        self.deletions += 1

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return _new(c.addressof(self.managed), _NAMES[type(self.managed)], None)
