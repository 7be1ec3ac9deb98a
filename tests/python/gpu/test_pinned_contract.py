"""Pinned memory behaves as cudaHostAlloc's: each program passes on stock too."""

import importlib.util
import textwrap

import pytest

from support.machines import Machine

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")

PRELUDE = """
import cupy, cupyx, multiprocessing, numpy, torch
def pinned(size): return torch.empty(size, dtype=torch.uint8, pin_memory=True)
def held(key="current"): return torch.cuda.host_memory_stats()[f"allocated_bytes.{key}"]
torch.cuda.init()
"""


def assert_as_on_stock(source):
    served = 'assert not pooled or millpond.stats("pinned").peak_held_bytes > 0'
    Machine().assert_as_on_stock(PRELUDE + textwrap.dedent(source) + served)


def test_growing_does_not_wait_for_a_kernel_that_waits_for_the_host():
    source = """
        poll = cupy.RawKernel('''extern "C" __global__ void poll(volatile int* flags) {
            for (long long start = clock64(); flags[0] == 0 && clock64() - start < 2e10;) {}
            flags[1] = flags[0];
        }''', "poll")
        flags, stream = cupyx.zeros_pinned(2, "int32"), cupy.cuda.Stream(non_blocking=True)
        pinned(20 * MIB)
        poll((1,), (1,), (cupy.uint64(flags.ctypes.data),), stream=stream)
        for size in (22, 48, 60, 70, 100, 1):
            pinned(size * MIB)
        flags[0] = 1
        stream.synchronize()
        assert flags[1] == 1, "the kernel gave up before the buffers were made"
    """
    assert_as_on_stock(source)


def test_a_forked_worker_and_the_gpu_see_each_others_writes():
    source = """
        pinned(20 * MIB)
        buffers = [pinned(size).zero_() for size in (100, 4 * MIB, 30 * MIB)]
        arrays = [buffer.numpy() for buffer in buffers]
        context = multiprocessing.get_context("fork")
        written = context.Event()
        def work():
            assert written.wait(60)
            for array in arrays:
                array += 4
        (worker := context.Process(target=work)).start()
        for buffer in buffers:
            buffer.copy_(torch.full_like(buffer, 3, device="cuda"), non_blocking=True)
        torch.cuda.synchronize()
        written.set()
        worker.join()
        assert all(buffer.cuda().eq(7).all() for buffer in buffers)
    """
    assert_as_on_stock(source)


def test_large_buffers_begin_on_a_page():
    source = """
        buffers = [pinned(size) for size in (3_000_000, 4 * MIB, 5_000_000, 4 * MIB, 5000, 9000)]
        assert [buffer.data_ptr() % 4096 for buffer in buffers] == [0] * 6
    """
    assert_as_on_stock(source)


def test_checkpoints_between_batches_reuse_their_memory_and_no_batch_keeps_it():
    source = """
        for _ in range(3):
            pinned(1020 * MIB)
            for _ in range(3):
                batch = pinned(8 * MIB)
        assert 1020 * MIB <= held("peak") <= 1040 * MIB
        torch._C._host_emptyCache()
        assert 8 * MIB <= held() <= 16 * MIB
    """
    assert_as_on_stock(source)


def test_copies_and_kernels_reach_buffers_whose_pages_have_moved():
    source = """
        def check(buffer, value):
            view = cupy.ndarray(len(buffer), "uint8", cupy.cuda.MemoryPointer(
                cupy.cuda.UnownedMemory(buffer.data_ptr(), len(buffer), buffer, 0), 0))
            assert buffer.is_pinned() and buffer.fill_(value).cuda().eq(value).all()
            view += 1
            torch.cuda.synchronize()
            assert buffer.eq(value + 1).all()
        for value, size in enumerate((60, 90, 130, 254)):
            check(pinned(size * MIB), value)
        torch._C._host_emptyCache()
        pinned(254 * MIB)
        check(batch := pinned(100 * MIB), 10)
        check(pinned(254 * MIB), 20)
        assert batch.cuda().eq(11).all() and held() <= 385 * MIB
        del batch
        torch._C._host_emptyCache()
        assert held() == 0
        check(pinned(254 * MIB), 30)
    """
    assert_as_on_stock(source)


def test_a_fork_takes_no_memory_for_a_pinned_data_set():
    source = """
        import os, resource
        data = pinned(1024 * MIB).fill_(1)
        def peak_kib(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        before = peak_kib()
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        assert peak_kib() - before < 64 << 10
    """
    assert_as_on_stock(source)


def test_the_host_statistics_count_the_cache():
    source = """
        def show():
            stats = torch.cuda.host_memory_stats()
            keys = "allocations.current", "allocated_bytes.current", "allocated_bytes.peak"
            keys += "num_host_alloc", "num_host_free", "host_alloc_time.count"
            print([stats[key] for key in (*keys, "host_free_time.count")])
        other = cupyx.empty_pinned(64 * MIB, "uint8")
        first, second = pinned(32 * MIB), pinned(128 * MIB)
        show()
        del second
        pinned(128 * MIB)
        show()
        torch._C._host_emptyCache()
        show()
        torch.cuda.reset_peak_host_memory_stats()
        torch.cuda.reset_accumulated_host_memory_stats()
        show()
    """
    assert_as_on_stock(source)


def test_cupy_copies_without_a_pinned_buffer_at_the_limit():
    source = """
        millpond.set_limit("2MiB", "pinned")
        with pytest.warns(RuntimeWarning, match="synchronous transfer"):
            assert cupy.asarray(numpy.ones(8 * MIB, "uint8")).sum() == 8 * MIB
    """
    Machine().run(PRELUDE + textwrap.dedent(source))
