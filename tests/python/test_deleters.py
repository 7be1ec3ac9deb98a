import ctypes
import gc
import weakref

import numpy as np
import pytest

import millpond
from support import dlpack, program
from support.dlpack import Producer
from support.gates import held


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_deleter_runs_once_after_the_last_consumer(version):
    producer = Producer(version=version)
    array = millpond.asarray(producer)
    holders = [array.__dlpack__(), millpond.convert(array, "torch"), np.from_dlpack(array), array]
    del array
    while holders:
        assert producer.deletions == 0
        holders.pop()
    gc.collect()
    assert producer.deletions == 1


def test_a_null_deleter_is_allowed():
    producer = Producer()
    producer.managed.deleter = dlpack.Deleter()
    assert np.asarray(millpond.asarray(producer)).sum() == 15


def test_a_deleter_waits_for_the_stream_that_took_the_array():
    producer, stream = Producer(), millpond.new_stream("cpu")
    array = millpond.asarray(producer, stream=stream)
    with held(stream):
        del array
        gc.collect()
        assert producer.deletions == 0
    millpond.wait_stream(millpond.CPUStream, stream)
    assert producer.deletions == 1


def test_a_deleter_runs_on_a_thread_that_python_never_saw():
    class Owner(bytearray):
        pass

    owner = Owner(8)
    alive = weakref.ref(owner)
    managed = dlpack.consume(millpond.asarray(owner).__dlpack__(max_version=(1, 0)))
    del owner
    assert alive() is not None
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, managed.deleter, ctypes.byref(managed))
    libc.pthread_join(thread, None)
    assert alive() is None


@pytest.mark.parametrize(
    "source", ["bytearray(8)", "numpy.ones(8)", "millpond.empty(8, device='cpu')"]
)
def test_a_deleter_may_run_after_the_interpreter_has_gone(source):
    result = program(f"""
        import ctypes, millpond, numpy
        from support import dlpack
        managed = dlpack.consume(millpond.asarray({source}).__dlpack__(max_version=(1, 0)))
        ctypes.CDLL(None).__cxa_atexit(managed.deleter, ctypes.byref(managed), None)
        del managed
    """)
    assert result.stderr == ""
