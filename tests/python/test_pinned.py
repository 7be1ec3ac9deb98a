"""PyTorch's and CuPy's pinned memory. tests/abi/pinned_test.cpp has the pool's own rules."""

import importlib.util

import pytest

from millpond.libraries.torch import shim_build
from support import program

pytestmark = [
    pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA"),
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy"),
]
BEFORE = """
    import cupy, cupyx, torch
    def pinned(size): return torch.empty(size, dtype=torch.uint8, pin_memory=True)
"""


def test_the_libraries_share_one_pool_with_no_rounding(machine):
    source = """
        torch.cuda.init()
        tensor = pinned(33 * MIB)
        address, stats = tensor.data_ptr(), millpond.stats("pinned")
        assert stats.live_bytes == 33 * MIB and stats.held_bytes <= 36 * MIB
        assert torch.cuda.host_memory_stats()["active_bytes.current"] == 33 * MIB
        del tensor
        array = cupyx.empty_pinned(20 * MIB, "uint8")
        array[-1] = 1
        assert array.ctypes.data == address and millpond.stats("pinned").live_bytes == 20 * MIB
        assert torch.cuda.host_memory_stats()["active_bytes.current"] == 0
        del array
        cupys = cupy.get_default_pinned_memory_pool()
        for release in (torch._C._host_emptyCache, cupys.free_all_blocks):
            pinned(MIB)
            assert millpond.stats("pinned").held_bytes > 0
            release()
            assert millpond.stats("pinned").held_bytes == 0

        millpond.set_limit("8MiB", "pinned")
        with pytest.raises(torch.OutOfMemoryError, match="its limit is 8.00 MiB"):
            pinned(9 * MIB)
        with pytest.raises(MemoryError, match="its limit is 8.00 MiB"):
            cupyx.empty_pinned(9 * MIB, "uint8")
        left_at_exit = pinned(1), pinned(0), cupyx.empty_pinned(1), cupyx.empty_pinned(0)
    """
    assert not machine.run(source, before=BEFORE, MILLPOND="pinned=on").stderr


def test_cupy_gets_the_error_of_its_own_allocator(machine):
    source = """
        import pickle
        millpond.set_limit(0, "pinned")
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError) as caught:
            cupy.cuda.alloc_pinned_memory(MIB)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert error.status == 2
            assert str(error).count("its limit is 0") == 1
    """
    machine.run(source, before=BEFORE, MILLPOND="pinned=on")


def test_pytorchs_statistics_count_its_cache_and_no_other_librarys(machine):
    source = """
        def figures():
            stats = torch.cuda.host_memory_stats()
            held, active = stats["allocated_bytes.current"], stats["active_bytes.current"]
            return held // MIB, active // MIB, stats["num_host_alloc"], stats["num_host_free"]
        torch.cuda.init()
        array, tensor = cupyx.empty_pinned(64 * MIB, "uint8"), pinned(32 * MIB)
        assert figures() == (32, 32, 1, 0)
        del tensor
        pinned(32 * MIB)
        assert figures() == (32, 0, 1, 0)
        torch._C._host_emptyCache()
        assert figures() == (0, 0, 1, 1)
        assert torch.cuda.host_memory_stats()["host_alloc_time.total"] > 0
    """
    machine.run(source, before=BEFORE, MILLPOND="pinned=on")


def test_forked_loader_workers_read_a_pinned_data_set(machine):
    source = """
        data = torch.empty(1000, 300, pin_memory=True).copy_(torch.arange(1000.0)[:, None])
        from torch.utils.data import DataLoader
        loader = DataLoader(data, 100, num_workers=2, multiprocessing_context="fork")
        assert millpond.stats("pinned").live_bytes >= data.nbytes
        assert torch.equal(torch.cat(list(loader)), data)
    """
    machine.run(source, before=BEFORE, MILLPOND="pinned=on")


@pytest.mark.gpu
def test_buffers_that_are_dropped_under_late_copies_arrive_intact():
    source = """
        import cupy, numpy, torch, millpond
        millpond.install()
        size, stream = 3 << 20, torch.cuda.Stream()
        with torch.cuda.stream(stream):
            millpond.sleep(0.3, stream)
            copies = [torch.full((size,), n).pin_memory().cuda(non_blocking=True) for n in range(8)]
        with cupy.cuda.Stream() as other:
            millpond.sleep(0.3, other)
            copies += [cupy.asarray(numpy.full(size, n)) for n in range(8, 16)]
        torch.cuda.synchronize()
        assert all(bool((copy == n).all()) for n, copy in enumerate(copies))
        assert millpond.stats("pinned").held_bytes > 0 and torch.ones(1).pin_memory().is_pinned()

        source, graph = torch.ones(size).pin_memory(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = source.cuda(non_blocking=True)
            total += torch.ones(size, pin_memory=True).cuda(non_blocking=True)
        del source
        torch.zeros(size, pin_memory=True)
        graph.replay()
        assert total.unique().tolist() == [2]
    """
    program(source, MILLPOND="pinned=on")
