import re
import threading
from pathlib import Path

import pytest
import torch

import millpond
from millpond import CPUStream
from support import MIB, program, shared_library

cupy = pytest.importorskip("cupy")


class Foreign:
    """A stream that the pool is never told of."""

    def __init__(self):
        self.ptr = cupy.cuda.runtime.streamCreateWithFlags(1)

    def __cuda_stream__(self):
        return 0, self.ptr

    def destroy(self):
        cupy.cuda.runtime.streamDestroy(self.ptr)


MAKERS = {
    "millpond": millpond.new_stream,
    "torch": torch.cuda.Stream,
    "accelerator": lambda: torch.Stream("cuda"),
    "cupy": lambda: cupy.cuda.Stream(non_blocking=True),
    "protocol": Foreign,
    "handle": lambda: Foreign().ptr,
    "default": millpond.default_stream,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_use_stream_reaches_every_library(make):
    with millpond.use_stream(make()) as stream:
        handles = torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr
        assert handles == (stream.__cuda_stream__()[1],) * 2
        assert millpond.current_stream() == stream
        assert (torch.ones(3, device="cuda").sum().item(), int(cupy.ones(3).sum())) == (3, 3)
    assert torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr == 0


def test_current_stream_follows_either_library():
    with cupy.cuda.Stream() as stream:
        assert millpond.current_stream().handle == stream.ptr
    with torch.cuda.Stream() as stream:
        assert millpond.current_stream().handle == stream.cuda_stream


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_waiter_sums_what_a_sleeping_stream_fills(make):
    waiter, target = millpond.new_stream(), make()
    ones = torch.zeros(100, 100, device="cuda")
    assert ones.sum().item() == 0
    with millpond.use_stream(target):
        millpond.sleep(0.5)
        ones.fill_(1)
    millpond.wait_stream(waiter, target)
    with millpond.use_stream(waiter):
        assert ones.sum().item() == 10_000


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("count", [1, 4 * MIB])
def test_record_stream_covers_work_queued_after_it(make, count):
    first, second = torch.cuda.Stream(), make()
    with torch.cuda.stream(first):
        x = torch.rand(count, device="cuda")
    first.synchronize()  # Under compute-sanitizer, a later wait for its kernel outlasts the sleep.
    address = x.data_ptr()
    millpond.record_stream(x[count // 2 :], second)
    millpond.sleep(0.5, second)
    del x
    first.synchronize()
    with torch.cuda.stream(first):
        y = torch.empty(count, device="cuda")
        assert y.data_ptr() != address
        millpond.wait_stream(CPUStream, second)
        assert torch.empty(count, device="cuda").data_ptr() == address


def test_an_array_may_outlive_pytorchs_object_for_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        arrays = [millpond.asarray(torch.ones(1, device="cuda")) for _ in range(1000)]
    assert {array.__cuda_array_interface__["stream"] for array in arrays} == {1}


def test_safe_streams_knows_the_libraries_streams():
    own, other = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    array = millpond.empty(8, stream=own)
    assert own in array.safe_streams()
    assert other not in array.safe_streams()
    millpond.wait_stream(other, own)
    assert other in array.safe_streams()


@pytest.mark.parametrize("is_known", [True, False])
def test_a_new_stream_with_a_dead_ones_handle_corrupts_nothing(is_known):
    def make():
        return cupy.cuda.Stream(non_blocking=True) if is_known else Foreign()

    def make_with_handle(handle):
        made = [make() for _ in range(8)]
        return next((stream for stream in made if stream.ptr == handle), None)

    same_handles = 0
    for _ in range(30):
        result, old = cupy.zeros(MIB, "float32"), make()
        torch.cuda.synchronize()
        with cupy.cuda.Stream.from_external(old):
            source = cupy.ones(MIB, "float32")
            millpond.sleep(0.03)
            cupy.copyto(result, source)
        handle = old.ptr
        if not is_known:
            old.destroy()
        del old
        new = make_with_handle(handle)
        del source
        same_handles += new is not None
        with cupy.cuda.Stream.from_external(new or make()):
            others = [cupy.full(MIB, 7, "float32") for _ in range(8)]
        torch.cuda.synchronize()
        assert (float(result.min()), float(result.max()), len(others)) == (1, 1, 8)
    assert same_handles > 0


def test_the_per_thread_stream_reads_a_dropped_tensor_intact():
    source = """
        import cupy, millpond, torch
        millpond.install()
        torch.zeros(2**24, device="cuda").add_(1), cupy.full(2**24, 7, "float32")  # Loads kernels.
        millpond.trim()
        source, result = torch.ones(2**24, device="cuda"), torch.zeros(2**24, device="cuda")
        other = cupy.cuda.Stream(non_blocking=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            torch.cuda._sleep(10**9)
            result.add_(source)
        del source
        with other:
            cupy.full(2**24, 7, "float32")
        torch.cuda.synchronize()
        assert result.max().item() == 1
    """
    program(source)


def test_per_thread_streams_stay_apart():
    results = []

    def read_slowly():
        with cupy.cuda.Stream.ptds:
            source = cupy.ones(MIB, "float32")
            millpond.sleep(0.05)
            results.append(source + 0)

    def overwrite():
        with cupy.cuda.Stream.ptds:
            results.extend(cupy.full(MIB, 7, "float32") for _ in range(8))

    for _ in range(3):
        results.clear()
        for work in (read_slowly, overwrite):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
        torch.cuda.synchronize()
        assert [float(array.max()) for array in results] == [1] + [7] * 8


def test_autograd_may_use_a_stream_that_the_program_has_dropped():
    weights = torch.ones(4, device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    with millpond.use_stream(millpond.new_stream()) as stream:
        loss, handle = weights.square().sum(), stream.handle
    stream.synchronize()
    del stream
    loss.backward()
    assert weights.grad.tolist() == [2] * 4
    assert millpond._native.is_kept(0, handle)


COUNTING_DRIVER = """
    #include <dlfcn.h>
    extern "C" {
    long events = 0;
    void* real(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }
    int cuEventCreate(void** event, unsigned flags) {
      ++events;
      return ((int (*)(void**, unsigned))real("cuEventCreate"))(event, flags);
    }
    int cuEventDestroy_v2(void* event) {
      --events;
      return ((int (*)(void*))real("cuEventDestroy_v2"))(event);
    }
    }
"""


def test_short_lived_streams_leak_no_stream_or_event(tmp_path):
    real_driver = re.search(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]
    driver = shared_library(COUNTING_DRIVER, tmp_path, real_driver)
    source = f"""
        import millpond; millpond.install()
        import ctypes, weakref, cupy
        arrays, handles, streams, events = [], [], weakref.WeakSet(), ctypes.CDLL({driver!r})
        for _ in range(100_000):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                arrays.append(cupy.empty(8))
            streams.add(stream)
            handles.append(stream.ptr)
        del stream
        assert not streams and not any(millpond._native.is_kept(0, h) for h in handles)
        assert 0 < ctypes.c_long.in_dll(events, "events").value < 1000
        assert millpond.stats().held_bytes < 2 * 512 * len(arrays)
    """
    program(source, MILLPOND=f"driver={driver}")
