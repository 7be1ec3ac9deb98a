"""PyTorch programs that are right on the stock allocator, each in a fresh process."""

import importlib.util
import textwrap

import pytest

from support import program

needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")

PRELUDE = """
import ctypes, millpond, pytest
from support import GIB, MIB
millpond.install()
import torch
def filled(size): return torch.ones(size, dtype=torch.uint8, device="cuda")
"""


def run(source, **environment):
    return program(PRELUDE + textwrap.dedent(source), **environment)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_named_backend_computes_pins_and_captures(backend):
    source = """
        x, graph = torch.ones(4).pin_memory().cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        graph.replay()
        assert y.sum().item() == 8 and millpond.stats().by_library["torch"] > 0
    """
    run(source, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")


def test_pinned_memory_keeps_its_settings_and_statistics():
    source = """
        pinned = torch.ones(8 * MIB, dtype=torch.uint8, pin_memory=True)
        assert pinned.is_pinned() and pinned.cuda(non_blocking=True).sum().item() == 8 * MIB
        assert torch.cuda.host_memory_stats()["allocated_bytes.current"] >= 8 * MIB
    """
    settings = "pinned_use_cuda_host_register:True,pinned_num_register_threads:2"
    run(source, PYTORCH_CUDA_ALLOC_CONF=settings)


def test_without_caching_a_dropped_tensor_is_unmapped():
    source = """
        address, base = filled(256 * MIB).data_ptr(), ctypes.c_size_t()
        find = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
        assert find(ctypes.byref(base), None, ctypes.c_size_t(address)) != 0
    """
    run(source, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@needs_cupy
def test_cupys_arrays_count_neither_as_reserved_nor_against_the_fraction():
    run("""
        import cupy
        torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
        kept = filled(64 * MIB), cupy.zeros(GIB, "uint8")
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() <= 32 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            filled(512 * MIB)
    """)


def test_empty_cache_empties_after_a_cudnn_search_that_did_not():
    run("""
        torch.backends.cudnn.benchmark = True
        torch._C._cudnn_set_conv_benchmark_empty_cache(False)  # As reduce-overhead does.
        layer = torch.nn.Conv2d(8, 8, 3).cuda().requires_grad_(False)
        images = torch.ones(2, 8, 32, 32, device="cuda")
        filled(GIB)
        layer(images)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() < 128 * MIB
    """)


def test_the_stream_sanitizer_finds_real_races_only():
    run("""
        from torch.cuda import _sanitizer
        _sanitizer.enable_cuda_sanitizer()
        for stream in [torch.cuda.Stream() for _ in range(4)]:
            with torch.cuda.stream(stream):
                torch.ones(64 * MIB, device="cuda").mul_(2)
        shared = filled(MIB)
        with pytest.raises(_sanitizer.CUDASanitizerErrors), torch.cuda.stream(stream):
            shared.mul_(2)
    """)


def test_a_green_context_stays_current():
    run("""
        from concurrent.futures import ThreadPoolExecutor
        from torch.cuda.green_contexts import GreenContext
        filled(1)
        green = GreenContext.create(16, 0)
        def first_tensor_of_a_thread():
            torch.cuda.set_device(0)
            torch.cuda.synchronize()
            green.set_context()
            torch.empty(8, device="cuda")
            green.pop_context()  # It asserts that the context is current.
        ThreadPoolExecutor(1).submit(first_tensor_of_a_thread).result()
    """)


def test_a_batch_systems_limit_on_addresses_is_enough():
    run("""
        import resource
        torch.cuda.mem_get_info()
        limit = int(open("/proc/self/statm").read().split()[0]) * 4096 + 20 * GIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert filled(4).sum().item() == 4 and filled(4 * GIB)[-1].item() == 1
    """)


@needs_cupy
def test_a_kernel_may_wait_for_a_signal_from_another_stream():
    run('''
        import cupy
        poll = cupy.RawKernel("""
            extern "C" __global__ void poll(volatile int* flags) {
              for (long long began = clock64(); !flags[0] && clock64() - began < 8000000000LL;) {}
              flags[1] = flags[0];
            }""", "poll")
        flags = torch.ones(2, dtype=torch.int32, device="cuda")
        polling, signalling = torch.cuda.Stream(), torch.cuda.Stream()
        def launch():
            with cupy.cuda.Stream.from_external(polling):
                poll((1,), (1,), (cupy.uint64(flags.data_ptr()),))
        for warm_up in (launch, lambda: flags.fill_(0)):  # Loading a kernel waits for the others.
            torch.cuda.synchronize()
            warm_up()
        torch.cuda.synchronize()
        with torch.cuda.stream(polling):
            scratch = torch.empty(GIB, dtype=torch.uint8, device="cuda")
            launch()
            del scratch
        with torch.cuda.stream(signalling):
            scratch = torch.empty(GIB, dtype=torch.uint8, device="cuda")
            flags[:1].fill_(1)
        torch.cuda.synchronize()
        assert flags[1].item() == 1
    ''')


@pytest.mark.parametrize("registers_all", [False, True])
def test_nccl_registers_a_pool_and_leaves_ordinary_tensors_out(registers_all):
    source = f"""
        import torch.distributed as dist
        device, kept = torch.device("cuda:0"), filled(64 * MIB)
        store = dist.HashStore()
        dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
        backend, pool = dist.group.WORLD._get_backend(device), torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            tensors = [filled(32 * MIB)]
        backend.register_mem_pool(pool)
        with torch.cuda.use_mem_pool(pool):
            tensors.append(filled(32 * MIB))
        for tensor in [*tensors, kept]:
            dist.all_reduce(tensor)
            assert tensor.max().item() == 1
        if not {registers_all}:  # Else PyTorch would deregister each segment twice, and abort.
            backend.deregister_mem_pool(pool)
        del tensors, pool
        torch.cuda.empty_cache()
        dist.destroy_process_group()
    """
    said = run(source, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK=str(int(registers_all))).stderr
    assert said.count("these are not registered with NCCL") == registers_all


@needs_cupy
def test_compiling_a_function_that_calls_cupy_warns_no_more_than_on_stock():
    source = """
        import warnings, cupy
        @torch.compile(backend="eager")
        def through_cupy(x):
            with cupy.cuda.Stream(non_blocking=False):
                doubled = cupy.from_dlpack(x + 1) * 2
            return torch.from_dlpack(doubled) + 1
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            assert through_cupy(filled(4)).tolist() == [5] * 4
        assert not [one for one in said if "millpond" in str(one.message)], said
        print(len(said))
    """
    assert int(run(source).stdout) <= int(run(source, MILLPOND="off").stdout)
