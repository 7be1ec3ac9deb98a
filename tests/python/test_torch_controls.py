"""PyTorch's settings, limits, hooks and statistics, on simulated GPUs and on a real one."""

import textwrap
from importlib.metadata import version

import pytest

from millpond.libraries.torch import shim_build
from support import program, torch_probe
from support.simulation import simulated

pytestmark = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")

PRELUDE = """
import ctypes, gc, os, warnings, millpond, pytest
from support import MIB
millpond.install()
import torch
def block(size, device="cuda"): return torch.empty(size, dtype=torch.uint8, device=device)
def foreign(size): return millpond.empty((size,), "uint8", device="cuda:0")
def is_on_the_pool(tensor): return millpond._native.pool_of(tensor.data_ptr()) is not None
def spare(): return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
"""
NO_SHIM = "from millpond.libraries.torch import shim_build; shim_build.KNOWN_MINORS = ()"


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def run(request):
    def run(*parts, before="", **environment):
        source = "\n".join([before, PRELUDE, *map(textwrap.dedent, parts)])
        return (simulated if request.param == "simulated" else program)(source, **environment)

    return run


@pytest.fixture(params=["", NO_SHIM], ids=["shim", "pluggable"])
def allocator(request):
    return request.param


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    library = torch_probe.build(tmp_path_factory.mktemp("probe"))
    return f"""
        torch.cuda.init()
        probe = ctypes.CDLL({library!r})
        probe.register_present.restype = probe.registered_bytes.restype = ctypes.c_size_t
        unknown_ends = ctypes.c_int.in_dll(probe, "unknown_ends")
    """


@pytest.mark.parametrize(
    ("variable", "backend"),
    [("PYTORCH_CUDA_ALLOC_CONF", "cudaMallocAsync"), ("PYTORCH_ALLOC_CONF", "native")],
)
def test_a_named_backend_is_harmless(run, allocator, variable, backend):
    source = f"""
        assert is_on_the_pool(block(4))
        torch._C._accelerator_setAllocatorSettings("backend:{backend},max_split_size_mb:64")
        assert os.environ[{variable!r}] == "backend: {backend}"
        assert torch.cuda.get_allocator_backend() == {"pluggable" if allocator else backend!r}
    """
    run(source, before=allocator, **{variable: f"backend: {backend}"})


def test_settings_may_come_after_the_import(run, allocator):
    source = """
        torch.cuda.get_allocator_backend()
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,per_process_memory_fraction:0.25"
        assert is_on_the_pool(block(4)) and torch.cuda.get_per_process_memory_fraction() == 0.25
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        with pytest.raises(ValueError, match="Unknown allocator backend"):
            torch._C._accelerator_setAllocatorSettings("backend:other")
    """
    run(source, before=allocator)


def test_a_backend_may_first_be_named_at_run_time(run):
    run("""
        block(4)
        assert torch.cuda.get_allocator_backend() == "millpond"
        torch._C._accelerator_setAllocatorSettings("backend:native")
        assert is_on_the_pool(block(4)) and torch.cuda.get_allocator_backend() == "native"
    """)


def test_tuning_is_accepted_and_reported(run):
    settings = (
        "max_split_size_mb:64,max_non_split_rounding_mb:64,large_segment_size_mb:32,"
        "garbage_collection_threshold:0.5,roundup_power2_divisions:[256:1,>:4],"
        "expandable_segments:True,release_lock_on_cudamalloc:True,"
        "graph_capture_record_stream_reuse:True,pinned_use_cuda_host_register:True,"
        "pinned_num_register_threads:4,pinned_use_background_threads:False"
    )
    source = """
        assert is_on_the_pool(block(4))
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        assert settings["expandable_segments"] and settings["pinned_num_register_threads"] == 4
    """
    run(source, PYTORCH_CUDA_ALLOC_CONF=settings)


@pytest.mark.parametrize(
    "switch",
    [
        "os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] = '1'",
        "torch.cuda.caching_allocator_enable(False)",
    ],
)
def test_caching_can_be_switched_off(run, switch):
    source = """
        tensor = block(8 * MIB)
        assert tensor.data_ptr() and not is_on_the_pool(tensor)
        tensor.record_stream(torch.cuda.Stream())
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(MIB))
        with pytest.raises(torch.OutOfMemoryError):
            block(1 << 61)
        del tensor
        assert torch.cuda.max_memory_allocated() == 0
    """
    run("torch.cuda.init()", switch, source)


def test_a_fraction_caps_pytorch_alone(run, allocator):
    source = """
        torch.cuda.set_per_process_memory_fraction(128 * MIB / torch.cuda.mem_get_info()[1])
        others, own = foreign(256 * MIB), block(96 * MIB)
        with pytest.raises(RuntimeError, match="CUDA out of memory"):
            block(96 * MIB)
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        torch.cuda.set_per_process_memory_fraction(1.0)
        block(96 * MIB)
    """
    run(source, before=allocator)


def test_reserved_bytes_leave_out_other_libraries(run, allocator):
    source = """
        def check():
            stats = torch.cuda.memory_stats()
            for kind in ("all", "small_pool", "large_pool"):
                current, peak, added, removed = (
                    stats[f"reserved_bytes.{kind}.{figure}"]
                    for figure in ("current", "peak", "allocated", "freed")
                )
                assert peak >= current == added - removed
                assert current >= stats[f"allocated_bytes.{kind}.current"]

        own, others = block(64 * MIB), [foreign(512 * MIB), foreign(1000)]
        check()
        assert spare() <= 32 * MIB and torch.cuda.max_memory_reserved() <= 96 * MIB
        assert torch.accelerator.memory_reserved() == torch.cuda.memory_reserved()
        block(256 * MIB)
        torch.cuda.empty_cache()
        check()
        assert spare() <= 32 * MIB and 320 * MIB <= torch.cuda.max_memory_reserved() <= 352 * MIB
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()
        del others
        check()
        assert spare() >= 512 * MIB
        assert "Allocated memory" in torch.cuda.memory_summary()
    """
    run(source, before=allocator)


def test_alone_pytorch_reserves_what_the_pool_holds(run):
    run("""
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            private = block(3 * MIB)
        kept = block(100), block(40 * MIB)
        block(200 * MIB)
        millpond.trim()
        ours, stats = millpond.stats(), torch.cuda.memory_stats()
        assert stats["reserved_bytes.all.current"] == ours.held_bytes < ours.peak_held_bytes
        assert stats["reserved_bytes.all.peak"] == ours.peak_held_bytes
        assert stats["reserved_bytes.all.allocated"] == ours.peak_held_bytes
        torch.cuda.reset_accumulated_memory_stats()
        assert torch.cuda.memory_stats()["reserved_bytes.all.freed"] == 0
    """)


def test_a_snapshot_agrees_with_the_statistics_beside_other_libraries(run):
    run("""
        kept = [make(size) for size in (1000, 5 * MIB, 48 * MIB) for make in (block, foreign)]
        segments = torch.cuda.memory_snapshot()
        assert sum(s["allocated_size"] for s in segments) == torch.cuda.memory_allocated()
        assert sum(s["total_size"] for s in segments) == torch.cuda.memory_reserved()
    """)


def test_the_stream_sanitizer_hears_of_every_block(run):
    run("""
        from torch.cuda import _gpu_trace
        events = []
        _gpu_trace.register_callback_for_memory_allocation(lambda at: events.append(("+", at)))
        _gpu_trace.register_callback_for_memory_deallocation(lambda at: events.append(("-", at)))
        torch._C._activate_gpu_trace()
        for is_caching in (True, False):
            torch.cuda.init()
            torch.cuda.caching_allocator_enable(is_caching)
            events.clear()
            address = block(MIB).data_ptr()
            assert events == [("+", address), ("-", address)]
    """)


def test_a_cudnn_search_does_not_spill(run, probe):
    source = """
        probe.begin_cudnn_search()
        with pytest.raises(torch.OutOfMemoryError):
            block(128 * MIB)
        torch.cuda.empty_cache()
        tensor = block(128 * MIB)
        assert millpond.stats(0).spilled_bytes > 0
    """
    run(probe, source, MILLPOND="limit=64MiB,spill=256MiB")


def test_only_the_call_that_ends_a_cudnn_search_keeps_idle_memory(run, probe):
    source = """
        block(256 * MIB)
        probe.begin_cudnn_search()
        torch.cuda.empty_cache()
        assert spare() >= 256 * MIB

        probe.begin_cudnn_search()
        with pytest.raises(torch.OutOfMemoryError):
            block(1 << 50)
        block(256 * MIB)
        torch.cuda.empty_cache()
        assert spare() == 0

        torch._C._cudnn_set_conv_benchmark_empty_cache(False)
        block(256 * MIB)
        probe.begin_cudnn_search()
        torch.cuda.empty_cache()
        assert spare() == 0
    """
    run(probe, source)


def test_nccl_registers_no_memory_whose_pages_may_move(run, probe):
    source = """
        tensor = block(64 * MIB)
        probe.track(0)
        probe.register_present(0)
        assert sum(s["allocated_size"] for s in torch.cuda.memory_snapshot()) == 64 * MIB
        del tensor
        torch.cuda.empty_cache()
        assert probe.registered_bytes() == unknown_ends.value == 0
    """
    assert run(probe, source).stderr.count("call register_mem_pool") == 1


OWN_ALLOCATOR = """
    driver = ctypes.CDLL("libcuda.so.1")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def take(size):
        segment = ctypes.c_void_p()
        driver.cuMemAlloc_v2(ctypes.byref(segment), ctypes.c_size_t(size))
        return segment.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def give(segment):
        driver.cuMemFree_v2(ctypes.c_void_p(segment))

    own = torch._C._cuda_customAllocator(
        *(ctypes.cast(call, ctypes.c_void_p).value for call in (take, give))
    )
"""


@pytest.mark.parametrize("source_of_segments", ["None", "own"])
def test_nccl_follows_a_pool_that_holds_tensors(run, probe, source_of_segments):
    source = f"""
        pool = torch.cuda.MemPool({source_of_segments})
        with torch.cuda.use_mem_pool(pool):
            tensors = [block(32 * MIB), block(64 * MIB)]
        probe.track(pool.id[1])
        assert probe.register_present(pool.id[1]) == tensors[0].data_ptr()
        assert probe.registered_bytes() == 96 * MIB
        with torch.cuda.use_mem_pool(pool):
            tensors += [block(16 * MIB), block(100), block(100)]
        assert probe.registered_bytes() == sum(s["total_size"] for s in pool.snapshot()) > 112 * MIB
        del tensors, pool
        gc.collect()
        assert probe.registered_bytes() == unknown_ends.value == 0
    """
    run(probe, OWN_ALLOCATOR, source)


def test_an_abandoned_capture_may_be_ended_again(run, probe):
    source = """
        pool = torch.cuda.MemPool()
        probe.begin_capture(pool.id[1])
        block(4)
        assert pool.use_count() == 1
        torch._C._cuda_endAllocateToPool(0, pool.id)
        torch._C._cuda_releasePool(0, pool.id)
        assert pool.use_count() == 1
        with pytest.raises(RuntimeError, match="not currently recording"):
            torch._C._cuda_endAllocateToPool(0, pool.id)
    """
    run(probe, source)


def since(minor):
    is_known = shim_build.has_cuda() and int(version("torch").split(".")[1]) >= minor
    return pytest.mark.skipif(not is_known, reason=f"needs PyTorch 2.{minor}")


@since(13)
def test_a_private_pool_reports_its_bytes_and_gives_an_address_again(run):
    run("""
        def reserved():
            pools = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
            return pools[name]["all"]["current"], pools[name]["all"]["peak"]

        pool, storage = torch.cuda.MemPool(), block(0).untyped_storage()
        name = pool.id
        with torch.cuda.use_mem_pool(pool):
            address = block(32 * MIB).data_ptr() + 8 * MIB
            storage._resize_with_addr_(4 * MIB, address)
        assert storage.data_ptr() == address and torch.cuda.memory_allocated() == 4 * MIB
        assert reserved() == (32 * MIB, 32 * MIB)
        with pytest.raises(RuntimeError, match="use_mem_pool"):
            block(0).untyped_storage()._resize_with_addr_(MIB, address)
        del storage, pool
        gc.collect()
        assert reserved() == (0, 32 * MIB)
    """)


@since(14)
def test_an_annotation_enters_the_history(run):
    run("""
        torch.cuda.memory._record_memory_history(stacks="python")
        tensor = block(MIB)
        torch.cuda.memory._annotate_tensor(tensor, "weights")
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
        notes = [(e["addr"], e["user_metadata"]) for e in trace if e["action"] == "annotate"]
        assert notes == [(tensor.data_ptr(), "weights")]
    """)


def test_the_programs_own_allocator_takes_over_with_a_warning(run):
    source = """
        with pytest.warns(RuntimeWarning, match="takes PyTorch off millpond's pool"):
            torch.cuda.change_current_allocator(torch.cuda.memory._CUDAAllocator(own))
        torch.cuda.mem_get_info()
        tensor = block(MIB)
        assert tensor.data_ptr() and not is_on_the_pool(tensor)
        del tensor
    """
    run(OWN_ALLOCATOR, source)


def test_the_pluggable_allocator_says_once_what_it_cannot_do(run):
    source = """
        for _ in range(2):
            torch.backends.cudnn.benchmark = True
            torch.cuda.change_current_allocator(torch.cuda.memory._CUDAAllocator(own))
            assert is_on_the_pool(block(4)) and not torch.backends.cudnn.benchmark
            torch.cuda.caching_allocator_enable(False)
    """
    said = run(OWN_ALLOCATOR, source, before=NO_SHIM, PYTORCH_NO_CUDA_MEMORY_CACHING="1").stderr
    for control in ["benchmark", "current_allocator", "allocator_enable", "MEMORY_CACHING"]:
        assert said.count(f"{control} has no effect") == 1


def test_a_large_tensor_counts_in_steps_of_512_bytes_in_statistics_and_snapshots(run):
    run("""
        tensors = [block(3_000_000), block(3_000_000)]
        (segment,) = torch.cuda.memory_snapshot()
        live = [one for one in segment["blocks"] if one["state"] == "active_allocated"]
        assert [one["address"] for one in live] == [tensor.data_ptr() for tensor in tensors]
        assert torch.cuda.memory_allocated() == segment["allocated_size"] == 2 * 3_000_320
        assert sum(one["size"] for one in segment["blocks"]) == segment["total_size"]
    """)


def test_a_pool_that_nccl_follows_is_not_paused(run, probe):
    source = """
        pools, tensors = [torch.cuda.MemPool() for _ in range(2)], []
        for pool in pools:
            with millpond.tag("model"), torch.cuda.use_mem_pool(pool):
                tensors.append(block(32 * MIB))
        probe.track(pools[0].id[1]), probe.register_present(pools[0].id[1])
        millpond.pause("model")
        stats = millpond.stats(0)
        assert stats.paused_bytes == stats.private_bytes == 32 * MIB, stats
        millpond.resume("model")
    """
    run(probe, source)


@pytest.mark.parametrize("context", ["all", "alloc"])
def test_a_trace_ends_in_what_empty_cache_gave_back_and_not_in_its_own_snapshot(run, context):
    run(f"""
        def trace(): return torch.cuda.memory._snapshot()["device_traces"][0]
        torch.cuda.memory._record_memory_history(context={context!r}, stacks="python")
        block(32 * MIB)
        assert trace()[-1]["action"] == "free_completed"
        assert trace()[-1]["action"] == "snapshot"
        torch.cuda.empty_cache()
        last = trace()[-1]
        assert (last["action"], last["size"]) == ("segment_unmap", 32 * MIB)
        assert ("empty_cache" in str(last.get("frames"))) == {context == "all"}
    """)


def test_going_back_through_a_trace_finds_each_block_in_one_segment(run):
    run("""
        torch.cuda.memory._record_memory_history(stacks="python")
        kept = block(20 * MIB)
        for size in 64, 32, 96:
            block(size * MIB), torch.cuda.empty_cache()
        again = block(48 * MIB)
        snapshot = torch.cuda.memory._snapshot()
        def pieces(begin, size): return set(range(begin // 512, (begin + size) // 512))
        mapped = set().union(*(pieces(s["address"], s["total_size"]) for s in snapshot["segments"]))
        for event in reversed(snapshot["device_traces"][0]):
            its = pieces(event["addr"], event["size"])
            if event["action"] in ("segment_free", "segment_unmap"):
                assert not its & mapped
                mapped |= its
            else:
                assert its <= mapped
                mapped -= its if event["action"].startswith("segment") else set()
    """)


def test_a_threads_first_tensor_gives_it_a_context(run, allocator):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        driver, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        def first_tensor():
            block(4)
            driver.cuCtxGetCurrent(ctypes.byref(current))
        block(4)
        ThreadPoolExecutor(1).submit(first_tensor).result()
        assert current.value
    """
    run(source, before=allocator)


def test_the_pluggable_allocators_gpus_reach_each_others_tensors():
    source = """
        tensors = block(8 * MIB, "cuda:0"), block(8 * MIB, "cuda:1")
        fill = ctypes.CDLL("libcuda.so.1").cuMemsetD8Async
        for device, tensor in zip((1, 0), tensors):
            with torch.cuda.device(device):
                assert fill(ctypes.c_size_t(tensor.data_ptr()), 1, ctypes.c_size_t(8), None) == 0
    """
    simulated(NO_SHIM + PRELUDE + textwrap.dedent(source))
