"""PyTorch's own ways to ask about, limit and place its memory."""

import ctypes
import gc
import json
import pickle

import pytest
import torch

import millpond
from support import MIB, program, shared_library


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator])
def test_peaks_are_kept_and_reset(api):
    block(1)
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    tensor = block(64 * MIB)
    assert api.memory_allocated() == before + 64 * MIB <= api.memory_reserved()
    del tensor
    assert api.max_memory_allocated() == before + 64 * MIB
    api.reset_peak_memory_stats()
    assert api.max_memory_allocated() == api.memory_allocated() == before
    reserved = api.memory_reserved()
    api.empty_cache()
    assert api.memory_reserved() <= reserved - 48 * MIB


def test_counters_and_the_summary():
    block(1)
    torch.cuda.reset_accumulated_memory_stats()
    block(100), block(2 * MIB)
    stats = torch.cuda.memory_stats()
    assert stats["allocation.small_pool.allocated"] == stats["allocation.large_pool.freed"] == 1
    assert stats["requested_bytes.all.allocated"] == 2 * MIB + 100
    assert stats["allocated_bytes.all.allocated"] == 2 * MIB + 512
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert torch.accelerator.get_memory_info()[1] == torch.cuda.mem_get_info()[1]


def test_a_fraction_limits_and_observers_hear_of_it():
    heard, total = [], torch.cuda.mem_get_info()[1]
    torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: heard.append(arguments))
    failures = torch.cuda.memory_stats().get("num_ooms", 0)
    torch.cuda.set_per_process_memory_fraction(0.05)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == 0.05
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
            block(total // 16)
        block(total // 64)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [arguments[:3] for arguments in heard] == [(0, total // 16, int(0.05 * total))]
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1


def test_raw_allocations_and_bad_frees():
    block(1)
    before = torch.cuda.memory_allocated()
    pointer = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before + MIB
    with pytest.raises(RuntimeError, match="not the start of a block"):
        torch.cuda.caching_allocator_delete(pointer + 512)
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="freed already"):
        torch.cuda.caching_allocator_delete(pointer)
    assert torch.cuda.memory_allocated() == before


def test_the_profiler_sees_memory():
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        block(8 * MIB)
    assert {8 * MIB, -8 * MIB} <= {event.device_memory_usage for event in profile.events()}


def test_history_opens_in_pytorchs_viewer(tmp_path):
    from torch.cuda import _memory_viz

    def allocate_the_witness():
        return block(3 * MIB)

    block(1)
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        witness, address = allocate_the_witness(), block(5 * MIB).data_ptr()
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    for segment in snapshot["segments"]:
        assert sum(part["size"] for part in segment["blocks"]) == segment["total_size"]
    blocks = {part["address"]: part for s in snapshot["segments"] for part in s["blocks"]}
    assert "allocate_the_witness" in str(blocks[witness.data_ptr()]["frames"])
    trace = snapshot["device_traces"][0]
    actions = [
        e["action"] for e in trace if e.get("addr") == address and "segment" not in e["action"]
    ]
    assert actions == ["alloc", "free_requested", "free_completed"]
    assert "<html" in _memory_viz.trace_plot(snapshot)
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "3.0MiB" in _memory_viz.trace(snapshot)


def test_a_mem_pool_keeps_its_memory_apart():
    before, pool = millpond.stats().private_bytes, torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = block(8 * MIB).data_ptr()
    assert all(tensor.data_ptr() != address for tensor in [block(8 * MIB) for _ in range(8)])
    with torch.cuda.use_mem_pool(pool):
        assert block(8 * MIB).data_ptr() == address
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    del pool
    gc.collect()
    assert millpond.stats().private_bytes == before


SUPPLIER = """
    #include <cstddef>
    extern "C" {
    int cudaMalloc(void**, std::size_t);
    int cudaFree(void*);
    int segments = 0;
    void* take(std::size_t size, int, void*) {
      void* p = nullptr;
      segments += cudaMalloc(&p, size) == 0;
      return p;
    }
    void give(void* p, std::size_t, int, void*) { cudaFree(p); --segments; }
    }
"""


def test_a_mem_pool_may_have_its_own_allocator(tmp_path):
    library = shared_library(SUPPLIER, tmp_path, f"{torch.__path__[0]}/lib/libc10_cuda.so")
    segments = ctypes.c_int.in_dll(ctypes.CDLL(library), "segments")
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.full((100,), n, device="cuda") for n in range(3)]
    assert (segments.value, [tensor.sum().item() for tensor in tensors]) == (1, [0, 100, 200])
    del tensors, pool
    gc.collect()
    assert segments.value == 0


def test_a_loaded_buffer_that_was_freed_is_not_held_beside_other_sizes():
    program("""
        import millpond; millpond.install()
        import torch
        loaded = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
        torch.cuda.synchronize()
        del loaded
        parts = [torch.ones(680 << 20, dtype=torch.uint8, device="cuda") for _ in range(3)]
        assert millpond.stats().peak_held_bytes < 3 << 30, millpond.stats()
    """)


CONVOLUTIONS = """
    import json, millpond; millpond.install()
    import torch
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    # A single block would get a fitted page, which goes back for other sizes by another rule.
    [torch.empty(1 << 24, dtype=torch.uint8, device="cuda") for _ in range(64)]
    least_held, sums = 1 << 60, []
    for side in (32, 48, 64):
        layer = torch.nn.Conv2d(32, 64, 3).cuda()
        images = torch.randn(16, 32, side, side, device="cuda")
        sums.append(layer(images).abs().sum().item())
        least_held = min(least_held, millpond.stats().held_bytes)
    print(json.dumps([sums, least_held]))
"""


def test_cudnn_benchmark_matches_stock_and_keeps_the_working_set():
    ours, least_held = json.loads(program(CONVOLUTIONS).stdout)
    stock, _ = json.loads(program(CONVOLUTIONS, MILLPOND="off").stdout)
    assert ours == pytest.approx(stock, rel=1e-3)
    assert least_held >= 1000 * MIB


def test_the_pluggable_fallback_records_streams_and_captures():
    program("""
        import millpond, torch
        from millpond.libraries.torch import shim_build
        shim_build.KNOWN_MINORS = ()
        millpond.install()
        x, side = torch.ones(1 << 22, device="cuda"), torch.cuda.Stream()
        assert millpond.stats().by_library["torch"] == 1 << 24
        address = x.data_ptr()
        x.record_stream(side)
        millpond.sleep(0.5, side)
        del x
        x, graph = torch.empty(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
        assert x.data_ptr() != address
        with torch.cuda.graph(graph):
            y = (x + 1) * 2
        others = [torch.zeros(1 << 22, device="cuda") for _ in range(8)]
        x.fill_(3)
        graph.replay()
        assert y.max().item() == 8 and not any(other.any() for other in others)
    """)


def test_a_lazy_clone_is_copied_on_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 20, device="cuda").fill_(1).add_(1)
        torch.cuda._sleep(10**9)
        clone = torch._lazy_clone(tensor.fill_(7)).add_(1)
        assert clone.min().item() == 8
