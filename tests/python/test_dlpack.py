import ctypes

import numpy as np
import pytest
import torch

import millpond
from support import dlpack, program
from support.dlpack import CPU, CUDA, PINNED, ROCM, Producer

V1 = {"max_version": (1, 0)}


@pytest.mark.parametrize("version", [None, (1, 0), (1, 9)])
def test_null_strides_are_row_major(version):
    producer = Producer((2, 3), version=version, byte_offset=16)
    array = millpond.asarray(producer)
    assert (array.shape, array.strides) == ((2, 3), (3, 1))
    assert np.asarray(array).tolist() == [[2, 3, 4], [5, 6, 7]]


def test_a_scalar_may_have_null_shape_and_strides():
    producer = Producer(None, byte_offset=40)
    assert np.asarray(millpond.asarray(producer))[()] == 5
    assert millpond.asarray(producer).shape == ()


@pytest.mark.parametrize("shape", [(1, 2), (3, 0)])
def test_an_absurd_stride_that_is_never_taken_does_no_harm(shape):
    array = millpond.asarray(Producer(shape, strides=(2**61 - 1, 1)))
    assert (array.strides, np.asarray(array).shape) == ((0, 1), shape)


def test_a_producer_from_before_max_version_is_asked_again():
    class Old:
        values = np.arange(3)
        __dlpack_device__ = values.__dlpack_device__

        def __dlpack__(self, stream=None):
            return self.values.__dlpack__()

    assert millpond.asarray(Old()).ptr == Old.values.ctypes.data


@pytest.mark.parametrize(
    ("max_version", "name"),
    [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((2, 0), b"dltensor_versioned"),
    ],
)
def test_max_version_chooses_the_capsule(max_version, name):
    array = millpond.empty(3, device="cpu")
    capsule = array.__dlpack__(max_version=max_version)
    assert dlpack.name_of(capsule) == name
    assert millpond.asarray(capsule).ptr == array.ptr
    with pytest.raises(BufferError, match="consumed already"):
        millpond.asarray(capsule)


def test_the_read_only_mark_survives_every_hop():
    values = np.arange(4.0)
    values.flags.writeable = False
    array = millpond.asarray(np.from_dlpack(millpond.asarray(values)))
    assert array.readonly
    assert not millpond.convert(array, "numpy").flags.writeable
    assert dlpack.contents(array.__dlpack__(**V1)).flags == dlpack.READ_ONLY
    assert millpond.convert(array, "torch").data_ptr() == values.ctypes.data
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()


def test_a_copy_is_marked_writable_and_elsewhere():
    values = np.arange(12.0).reshape(3, 4)[::-1, ::2]
    values.flags.writeable = False
    array = millpond.asarray(values)
    capsule = array.__dlpack__(copy=True, **V1)
    assert dlpack.contents(capsule).flags == dlpack.IS_COPIED
    copy = np.asarray(millpond.asarray(capsule))
    assert copy.tolist() == values.tolist()
    assert not np.shares_memory(copy, values)
    assert np.shares_memory(np.from_dlpack(array, copy=False, device="cpu"), values)


def test_another_device_needs_a_copy_that_millpond_can_make():
    array = millpond.empty(3, device="cpu")
    with pytest.raises(BufferError, match="without a copy"):
        array.__dlpack__(dl_device=(CUDA, 0), copy=False)
    with pytest.raises(BufferError, match="cannot be copied to rocm:0"):
        array.__dlpack__(dl_device=(ROCM, 0))


@pytest.mark.parametrize("name", ["max_version", "dl_device"])
def test_a_malformed_argument_is_named(name):
    with pytest.raises(TypeError, match=name):
        millpond.empty(1, device="cpu").__dlpack__(**{name: 1})


def test_pinned_memory_is_given_to_the_host_in_place():
    producer = Producer(device=(PINNED, 0))
    address = ctypes.addressof(producer.values)
    assert (
        np.from_dlpack(millpond.asarray(producer), device="cpu", copy=False).ctypes.data == address
    )
    assert millpond.convert(producer, "torch").data_ptr() == address


@pytest.mark.parametrize(
    ("description", "text"),
    [
        ({"version": (2, 0)}, "version 2.0"),
        ({"shape": (2, -3)}, "negative"),
        ({"shape": None, "ndim": 2}, "no shape"),
        ({"ndim": -1}, "-1 dimensions"),
        ({"data": None}, "null pointer"),
        ({"code": 99}, "code 99"),
        ({"bits": 0}, "0 bits"),
        ({"lanes": 0}, "0 lanes"),
        ({"shape": (2**40, 2**40)}, "overflows"),
        ({"shape": (4,), "strides": (2**61 - 1,)}, "overflows"),
    ],
)
def test_a_malformed_capsule_is_refused_and_left_to_its_producer(description, text):
    producer = Producer(**description)
    capsule = producer.__dlpack__()
    with pytest.raises(BufferError, match=text):
        millpond.asarray(capsule)
    assert (dlpack.name_of(capsule), producer.deletions) == (b"dltensor_versioned", 0)


def test_a_producer_that_contradicts_itself_is_refused():
    producer = Producer()
    producer.device = (CUDA, 0)
    with pytest.raises(BufferError, match="its producer said"):
        millpond.asarray(producer)
    producer.__dlpack__ = lambda **_: "text"
    with pytest.raises(BufferError, match="not a DLPack capsule"):
        millpond.asarray(producer)


@pytest.mark.parametrize(("stream", "sent"), [(None, 1), (0, 1), (1, 1), (-1, -1)])
def test_cuda_producers_are_never_sent_stream_0(stream, sent):
    producer = Producer(device=(CUDA, 0))
    assert millpond.asarray(producer, stream=stream).device == "cuda:0"
    assert producer.streams == [sent]


@pytest.mark.parametrize(
    ("device", "stream", "error"),
    [
        (CUDA, -2, ValueError),
        (CUDA, 7, ValueError),
        (CUDA, 1.0, TypeError),
        (CUDA, "1", TypeError),
        (CUDA, True, TypeError),
        (ROCM, 1, ValueError),
        (ROCM, 2, ValueError),
        (CPU, 1, ValueError),
    ],
)
def test_invalid_stream_numbers_are_refused(device, stream, error):
    producer = Producer(device=(device, 0))
    array = millpond.asarray(producer)
    with pytest.raises(error, match="stream"):
        array.__dlpack__(stream=stream)


def test_rocm_arrays_pass_through_with_their_own_numbering():
    producer = Producer(device=(ROCM, 1))
    array = millpond.asarray(producer, stream=0)
    assert (array.device, array.__dlpack_device__()) == ("rocm:1", (ROCM, 1))
    for stream in (None, 0, 77, -1):
        assert dlpack.contents(array.__dlpack__(stream=stream)).tensor.data == array.ptr
    assert producer.streams == [0, 0, 0, 77]
    with pytest.raises(ValueError, match="ROCm"):
        millpond.asarray(producer, stream=1)
    assert not hasattr(array, "__cuda_array_interface__")


def test_importing_from_a_producer_that_names_its_gpu_starts_no_driver():
    program("""
        import millpond
        from support.dlpack import CUDA, Producer
        producer = Producer(device=(CUDA, 1))
        array = millpond.asarray(producer)
        assert array.__dlpack_device__() == (CUDA, 1)
        array.__dlpack__(stream=1), array.__dlpack__(stream=None), array.__dlpack__(stream=-1)
        assert not millpond._native.has_started_driver()
    """)


class Table(ctypes.Structure):
    _out = ctypes.POINTER(ctypes.c_void_p)
    ErrorSink = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("previous", ctypes.c_void_p),
        (
            "allocate",
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, _out, ctypes.c_void_p, ErrorSink),
        ),
        ("from_object", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _out)),
        (
            "to_object",
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.py_object)),
        ),
        ("view_of_object", ctypes.c_void_p),
        ("current_stream", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int32, _out)),
    )

    @classmethod
    def of(cls, kind):
        return cls.from_address(
            dlpack.pointer_in(kind.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        )

    def object_of(self, managed):
        result = ctypes.py_object()
        assert self.to_object(managed, result) == 0
        return result.value


def test_the_c_exchange_tables_of_millpond_and_pytorch_understand_each_other():
    ours, theirs, managed = Table.of(millpond.Array), Table.of(torch.Tensor), ctypes.c_void_p()
    tensor = torch.arange(6).reshape(2, 3).t()
    assert theirs.from_object(tensor, managed) == 0
    array = ours.object_of(managed)
    assert (type(array), array.ptr, array.strides) == (millpond.Array, tensor.data_ptr(), (1, 3))
    assert ours.from_object(array, managed) == 0
    assert theirs.object_of(managed).equal(tensor)
    assert ours.current_stream(CPU, 0, managed) == 0
    assert managed.value is None


def test_the_c_exchange_table_allocates_or_reports_why_not():
    table, managed, errors = Table.of(millpond.Array), ctypes.c_void_p(), []
    sink = Table.ErrorSink(lambda _context, kind, _text: errors.append(kind))
    small, huge = Producer((5, 2)), Producer((2**50,))
    assert table.allocate(ctypes.addressof(small.managed.tensor), managed, None, sink) == 0
    assert table.object_of(managed).shape == (5, 2)
    assert table.allocate(ctypes.addressof(huge.managed.tensor), managed, None, sink) == -1
    assert errors == [b"MemoryError"]
