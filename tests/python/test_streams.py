import copy
import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import millpond
from millpond import CPUStream
from support import MIB, program
from support.gates import held


def fill_later(array, value, stream):
    view = np.asarray(array)
    millpond.sleep(0.2, stream)
    stream.enqueue(lambda: view.fill(value))


def test_use_stream_nests_and_belongs_to_its_thread(device):
    outer, inner, seen = millpond.new_stream(device), millpond.new_stream(device), []
    with millpond.use_stream(outer):
        with pytest.raises(KeyError), millpond.use_stream(inner):
            assert millpond.current_stream(device) == inner
            raise KeyError
        assert millpond.current_stream(device) == outer
        thread = threading.Thread(target=lambda: seen.append(millpond.current_stream(device)))
        thread.start()
        thread.join()
    assert seen == [millpond.current_stream(device)] == [millpond.default_stream(device)]
    assert millpond.get_device(outer) == device
    assert millpond.is_cuda(outer) == (device != "cpu")


def test_the_default_stream_of_the_host_is_the_calling_thread():
    assert millpond.default_stream("cpu") == CPUStream
    with millpond.use_stream(CPUStream):
        assert millpond.current_stream("cpu") == CPUStream


KINDS = ["thread", "worker", pytest.param("gpu", marks=pytest.mark.gpu)]


def stream_of(kind):
    return (
        CPUStream if kind == "thread" else millpond.new_stream("cuda" if kind == "gpu" else "cpu")
    )


@pytest.mark.parametrize("waiter_kind", KINDS)
@pytest.mark.parametrize("target_kind", KINDS)
def test_a_waiter_sees_what_its_target_wrote(waiter_kind, target_kind):
    waiter, target, sums = stream_of(waiter_kind), stream_of(target_kind), []
    ones = torch.zeros(100, 100, pin_memory="gpu" in (waiter_kind, target_kind))
    view = ones.numpy()
    millpond.sleep(0.5, target)
    target.enqueue(lambda: view.fill(1))
    millpond.wait_stream(waiter, target)
    waiter.enqueue(lambda: sums.append(view.sum()))
    waiter.synchronize()
    assert sums == [10_000]


def test_a_device_stream_waits_without_blocking_the_host(device):
    waiter, target, ran = millpond.new_stream(device), millpond.new_stream(device), []
    with held(target):
        millpond.wait_stream(waiter, target)
        waiter.enqueue(lambda: ran.append(1))
        assert not ran
    millpond.wait_stream(CPUStream, waiter)
    assert ran


@pytest.mark.usefixtures("fresh_pool")
@pytest.mark.parametrize("view", [lambda a: a, lambda a: torch.from_dlpack(a)[1000:]])
@pytest.mark.parametrize("name", [lambda stream: stream, lambda stream: stream.handle])
def test_a_recorded_stream_keeps_a_block_until_it_has_passed(device, view, name):
    first, second = millpond.new_stream(device), millpond.new_stream(device)
    array = millpond.empty(4 * MIB, stream=first)
    address = array.ptr
    millpond.record_stream(view(array), name(second))
    with held(second):
        del array
        first.synchronize()
        other = millpond.empty(4 * MIB, stream=first)
        assert other.ptr != address
    millpond.wait_stream(CPUStream, second)
    assert millpond.empty(4 * MIB, stream=first).ptr == address


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_outside_memory_is_held_until_a_recorded_stream_has_passed(make):
    stream, array = millpond.new_stream("cpu"), make(100)
    alive = weakref.ref(array)
    millpond.record_stream(array[10:], stream)
    gc.collect()
    with held(stream):
        del array
        gc.collect()
        assert alive() is not None
    millpond.wait_stream(CPUStream, stream)
    assert alive() is None


def test_safe_streams_grow_with_waits(device):
    own, second, third = (millpond.new_stream(device) for _ in range(3))
    with held(own):
        array = millpond.empty(8, stream=own)
        assert array.safe_streams() == {own}
        millpond.wait_stream(second, own)
        assert array.safe_streams() == {own, second}
        millpond.wait_stream(third, second)
        assert third in array.safe_streams()
        assert millpond.default_stream(device) not in array.safe_streams()
    own.synchronize()
    assert millpond.default_stream(device) in array.safe_streams()


@pytest.mark.parametrize(
    "read", [np.asarray, np.from_dlpack, torch.from_dlpack, lambda a: millpond.convert(a, "torch")]
)
def test_the_host_waits_for_the_stream_that_writes(read):
    stream = millpond.new_stream("cpu")
    array = millpond.empty(100, stream=stream)
    np.asarray(array)[:] = 0
    fill_later(array, 7, stream)
    assert read(array).sum() == 700


def test_memory_and_work_outlive_their_stream():
    stream = millpond.new_stream("cpu")
    array = millpond.empty(100, stream=stream)
    np.asarray(array)[:] = 0
    fill_later(array, 3, stream)
    del stream
    assert np.asarray(array).sum() == 300


def test_an_error_in_a_host_function_is_reported_and_the_stream_goes_on(monkeypatch):
    stream, seen = millpond.new_stream("cpu"), []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: seen.append(report.exc_type))
    stream.enqueue(lambda: 1 / 0)
    stream.enqueue(lambda: seen.append("next"))
    stream.synchronize()
    assert seen == [ZeroDivisionError, "next"]


def test_a_copy_of_a_stream_is_the_same_stream():
    stream = millpond.new_stream("cpu")
    assert copy.deepcopy([stream])[0] is copy.copy(stream) is stream
    assert pickle.loads(pickle.dumps(CPUStream)) is CPUStream
    with pytest.raises(TypeError, match="belongs to this process"):
        pickle.dumps(stream)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs PyTorch for CUDA")
def test_pytorchs_cpu_streams_are_the_calling_thread():
    for stream in (torch.Stream("cpu"), torch.cpu.Stream()):
        with millpond.use_stream(stream) as chosen:
            assert chosen == CPUStream


class Speaks:
    def __init__(self, answer):
        self.__cuda_stream__ = lambda: answer


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        (None, TypeError),
        (True, TypeError),
        (1.0, TypeError),
        (Speaks((1, 0)), TypeError),
        (Speaks(7), TypeError),
        (-1, ValueError),
        (-5, ValueError),
        (999_983, ValueError),
        (123456, ValueError),
        (2**70, ValueError),
    ],
)
def test_what_is_not_a_stream_is_refused(stream, error):
    with pytest.raises(error, match="stream"):
        millpond.wait_stream(CPUStream, stream)


def test_a_stream_of_another_device_is_refused():
    with pytest.raises(ValueError, match="not a stream of cpu"):
        millpond.empty(1, device="cpu", stream=Speaks((0, 0)))


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_a_sleep_has_a_sensible_length(seconds):
    with pytest.raises(ValueError, match="sleep"):
        millpond.sleep(seconds, CPUStream)


@pytest.mark.parametrize(
    "wait",
    [
        "millpond.wait_stream(millpond.CPUStream, stream)",
        "memoryview(array)",
        "numpy.from_dlpack(array)",
        "del array; millpond.trim()",
        "del array; millpond.empty(60 << 20, 'uint8', 'cpu')",
    ],
)
def test_ctrl_c_ends_a_wait_and_loses_nothing(wait):
    source = f"""
        import millpond, numpy, os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        millpond.set_limit("64MiB")
        stream, gate = millpond.new_stream("cpu"), threading.Event()
        array = millpond.empty(60 << 20, "uint8", "cpu", stream)
        millpond._native.enqueue(-1, stream.handle, gate.wait)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            {wait}
        except KeyboardInterrupt:
            print("interrupted")
        gate.set()
        array = None
        millpond.empty(64 << 20, "uint8", "cpu")
    """
    assert program(source).stdout == "interrupted\n"
