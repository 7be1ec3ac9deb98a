import array as stdlib_array
import hashlib
import io
import random

import numpy as np
import pytest

import millpond
from support.dlpack import CUDA, Producer

GOOD = {"version": 3, "shape": (2, 3), "typestr": "<f4", "data": (4096, False)}


class Describes:
    def __init__(self, **changes):
        entries = {**GOOD, **changes}
        self.__cuda_array_interface__ = {k: v for k, v in entries.items() if v is not ...}


class DescribesAndNamesItsGpu(Describes):
    def __dlpack_device__(self):
        return CUDA, 0


@pytest.mark.parametrize(
    ("changes", "strides", "exported"),
    [
        ({"version": 2}, (3, 1), None),
        ({"strides": None, "stream": None}, (3, 1), None),
        ({"strides": (4, -8), "stream": 1}, (1, -2), (4, -8)),
        ({"data": (4096, True)}, (3, 1), None),
    ],
)
def test_the_cuda_array_interface_round_trips(changes, strides, exported):
    array = millpond.asarray(DescribesAndNamesItsGpu(**changes))
    assert (array.ptr, array.dtype, array.strides) == (4096, "float32", strides)
    assert array.__cuda_array_interface__ == {
        **GOOD,
        "data": changes.get("data", GOOD["data"]),
        "strides": exported,
        "stream": 1,
    }


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
@pytest.mark.parametrize("address", [0, None, 1234])
def test_an_empty_array_needs_no_pointer_query(shape, address):
    array = millpond.asarray(Describes(shape=shape, typestr="<i2", data=(address, False)))
    assert (array.shape, array.dtype) == (shape, "int16")
    assert array.__cuda_array_interface__["data"] == (0, False)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"shape": ...}, BufferError, "no 'shape'"),
        ({"data": ...}, BufferError, "no 'data'"),
        ({"version": 4}, BufferError, "version is 4"),
        ({"shape": 6}, BufferError, "'shape' must hold integers"),
        ({"shape": (2.0, 3)}, BufferError, "'shape' must hold integers"),
        ({"shape": (2, -3)}, BufferError, "negative"),
        ({"shape": (2**70,)}, BufferError, "overflows"),
        ({"data": 4096}, BufferError, "not a pair"),
        ({"data": (0, False)}, BufferError, "null pointer"),
        ({"data": (-8, False)}, BufferError, "address"),
        ({"data": (None, False)}, BufferError, "'data' must hold integers"),
        ({"strides": (4,)}, BufferError, "2 dimensions but 1 strides"),
        ({"strides": (12, 6)}, BufferError, "not whole elements"),
        ({"typestr": ">f4"}, BufferError, "byte order"),
        ({"typestr": "<V2"}, BufferError, "'<V2' cannot be represented"),
        ({"typestr": "<f16"}, BufferError, "cannot be represented"),
        ({"typestr": 4}, BufferError, "not a string"),
        ({"mask": object()}, BufferError, "mask"),
        ({"stream": 0}, ValueError, "cannot be 0"),
        ({"stream": -1}, ValueError, "cannot be -1"),
        ({"stream": 9}, ValueError, "not a CUDA stream"),
        ({"stream": "1"}, TypeError, "not an int"),
    ],
)
def test_a_malformed_interface_names_its_fault(changes, error, text):
    with pytest.raises(error, match=text):
        millpond.asarray(DescribesAndNamesItsGpu(**changes))


def test_the_interface_never_calls_bfloat16_float16():
    producer = Producer(device=(CUDA, 0), code=4, bits=16)
    array = millpond.asarray(producer, stream=-1)
    assert not hasattr(array, "__cuda_array_interface__")
    with pytest.raises(BufferError, match="bfloat16"):
        _ = array.__cuda_array_interface__
    with pytest.raises(BufferError, match="not in host memory"):
        np.asarray(array)


@pytest.mark.parametrize(
    ("source", "dtype", "readonly"),
    [
        (b"abcd", "uint8", True),
        (bytearray(4), "uint8", False),
        (stdlib_array.array("h", [1, 2]), "int16", False),
        (memoryview(np.arange(6.0).reshape(2, 3).T[::-1]), "float64", False),
        (memoryview(np.array([1j], "complex64")), "complex64", False),
        (memoryview(np.array(True)), "bool", False),
    ],
)
def test_buffers_round_trip(source, dtype, readonly):
    array = millpond.asarray(source)
    assert (array.dtype, array.readonly, array.device) == (dtype, readonly, "cpu")
    assert np.shares_memory(np.asarray(array), np.asarray(memoryview(source)))
    assert memoryview(array).tobytes() == memoryview(source).tobytes()


@pytest.mark.parametrize("dtype", [">i4", "i4,i4", "S3", "longdouble"])
def test_buffers_of_other_types_are_refused(dtype):
    with pytest.raises(BufferError, match=r"represented|byte order"):
        millpond.asarray(memoryview(np.zeros(2, dtype)))


def test_a_buffer_is_not_misread_or_written_against_its_mark():
    values = np.arange(6, dtype="uint8").reshape(2, 3)
    assert hashlib.sha1(millpond.asarray(values)).digest() == hashlib.sha1(values).digest()
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha1(millpond.asarray(values.T))
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"12").readinto(millpond.asarray(b"ab"))


def test_what_is_not_an_array_is_refused():
    with pytest.raises(TypeError, match="list is not an array"):
        millpond.asarray([1, 2])


def test_a_damaged_interface_is_read_as_it_is_or_refused():
    chooser = random.Random(0)
    numbers = [0, 1, 2, 3, 4, 8, -1, -4, 4096, 2**31, 2**61, 2**62, 2**63 - 1, -(2**63), 2**64]
    scalars = [*numbers, None, ..., True, 1.5, float("nan"), "", b"ab", {}, object(), np.arange(2)]
    scalars += ["<f4", "|b1", "<i0", "<c16", "=u8", "<f", "f4", "<U3", "<i\u00b2", "\ud800", "\0"]

    def value():
        if chooser.random() < 0.4:
            return chooser.choice(scalars)
        pool = chooser.choice([numbers, numbers, scalars])
        return tuple(chooser.choices(pool, k=chooser.choice([0, 1, 2, 2, 2, 2, 65])))

    accepted = 0
    for _ in range(20_000):
        keys = chooser.sample([*GOOD, "strides", "mask", "descr"], chooser.randint(1, 2))
        source = DescribesAndNamesItsGpu(**{key: value() for key in keys})
        try:
            array = millpond.asarray(source)
        except BufferError:
            continue
        accepted += 1
        given, taken = source.__cuda_array_interface__, array.__cuda_array_interface__
        assert taken["shape"] == tuple(given["shape"])
        assert 0 in array.shape or array.ptr == given["data"][0]
    assert 1000 < accepted < 19_000
