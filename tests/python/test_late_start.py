"""`install()` after the GPU has been used, on simulated GPUs and on a real one."""

import importlib.util
import textwrap

import pytest

from millpond.libraries.torch import shim_build
from support.machines import Machine

needs_torch = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")

HELPERS = """
    import gc, millpond
    def is_pooled(address): return millpond._native.pool_of(int(address)) is not None
    def start_late(*texts):
        with pytest.warns(RuntimeWarning, match="started after the GPU was first used") as said:
            millpond.install()
        (warning,) = said
        assert all(text in str(warning.message) for text in texts), warning.message
        assert warning.filename == "<string>"
"""
TORCH = """
    import torch
    from torch.cuda import memory_allocated, memory_reserved
    def block(size): return torch.empty(size, dtype=torch.uint8, device="cuda")
    def segment_of(address):
        found = [one for one in torch.cuda.memory_snapshot() if one["address"] == address]
        return found[0] if found else None
"""


def run(machine, *parts, **environment):
    source = "\n".join(map(textwrap.dedent, [HELPERS, *parts]))
    assert "millpond" not in machine.run(source, pooled=False, **environment).stderr


@needs_torch
def test_pytorchs_old_tensors_stay_with_their_allocator(machine):
    source = """
    old, resized, raw = block(64 * MIB), block(0), torch.cuda.caching_allocator_alloc(32 * MIB)
    block(256 * MIB)
    capacity = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.75)
    start_late("PyTorch's 96.00 MiB of tensors")
    assert torch.cuda.current_device() == 0
    assert memory_reserved() == memory_allocated() == 96 * MIB
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.75)
    with pytest.raises(torch.OutOfMemoryError):
        block(int(0.8 * capacity))

    new = block(16 * MIB)
    assert is_pooled(new.data_ptr()) and not is_pooled(old.data_ptr())
    assert memory_allocated() == torch.accelerator.memory_allocated() == 112 * MIB
    assert segment_of(old.data_ptr())["allocated_size"] == 64 * MIB
    assert torch.cuda.max_memory_allocated() == 352 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 112 * MIB

    torch.cuda.caching_allocator_delete(raw)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(raw)
    resized.resize_(MIB)
    del old, new, resized
    assert (memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 112 * MIB)
    torch.cuda.empty_cache()
    assert memory_reserved() == 0
    """
    run(machine, TORCH, source)


@needs_torch
def test_the_pool_gets_what_old_tensors_leave_when_the_card_is_full(simulated):
    source = """
    old, on_the_peer = block(3072 * MIB), torch.empty(1, device=1)
    start_late()
    del old
    assert memory_reserved() == 3072 * MIB
    array = millpond.empty(2048 * MIB, "uint8", 0)
    assert memory_reserved() == 0
    assert simulated_gpus.can_write(1, array.ptr)  # PyTorch may have enabled peer access.
    """
    run(simulated, TORCH, source)


@needs_torch
def test_old_private_pools_carry_on_and_both_allocators_follow_new_ones(machine):
    source = """
    old_pool, unfinished = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(old_pool):
        address = block(32 * MIB).data_ptr()
    resized, recorded = block(0), block(64 * MIB)
    with torch.cuda.use_mem_pool(unfinished):
        start_late()
    assert unfinished.use_count() == 1

    with torch.cuda.use_mem_pool(old_pool):
        assert old_pool.use_count() == 2
        assert block(32 * MIB).data_ptr() == address
    assert old_pool.use_count() == 1
    assert [one["address"] for one in old_pool.snapshot()] == [address]
    assert is_pooled((outside := block(32 * MIB)).data_ptr())
    del old_pool
    gc.collect()
    assert segment_of(address) is None

    new_pool = torch.cuda.MemPool()
    for _ in range(2):
        with torch.cuda.use_mem_pool(new_pool):
            assert is_pooled((inside := block(MIB)).data_ptr())
            address = resized.resize_(48 * MIB).data_ptr()
    del resized, inside
    torch.cuda.empty_cache()
    assert segment_of(address) is not None  # As a graph needs it.
    del new_pool
    gc.collect()
    torch.cuda.empty_cache()
    assert segment_of(address) is None

    with torch.cuda.use_mem_pool(last := torch.cuda.MemPool()):
        recorded.record_stream(torch.cuda.Stream())
        address = recorded.data_ptr()
        del recorded
    assert segment_of(address)["blocks"][0]["state"] == "active_pending_free"
    """
    run(machine, TORCH, source)


@needs_torch
def test_a_start_that_cannot_be_late_changes_nothing(machine):
    source = """
    import sys, types
    from millpond.libraries.torch import shim_build
    old, before = block(MIB), torch.Tensor.__dlpack__
    class TreeManagerContainer:
        tree_manager = types.SimpleNamespace(roots={})
    trees = TreeManagerContainer()
    name = "torch._inductor.cudagraph_trees"
    sys.modules[name] = types.SimpleNamespace(TreeManagerContainer=TreeManagerContainer)
    with pytest.raises(millpond.InstallError, match="Call torch.compiler.reset"):
        millpond.install(limit="1GiB")
    assert millpond.stats("cpu").limit is None
    trees.tree_manager.roots = None

    shim_build.KNOWN_MINORS = ()
    with pytest.raises(millpond.InstallError, match="late start is not possible, because"):
        millpond.install("torch")
    with pytest.warns(RuntimeWarning, match="leaves torch alone.*millpond run"):
        millpond.install()
    assert torch.Tensor.__dlpack__ is before
    assert not is_pooled((new := block(MIB)).data_ptr())
    """
    run(machine, TORCH, source)


@needs_torch
@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_values_graphs_and_streams_survive_a_late_start(settings):
    source = """
    x, side = torch.arange(1024.0, device="cuda"), torch.cuda.Stream()
    used_aside, sent = torch.ones(1 << 24, device="cuda"), torch.ones(1024, device="cuda")
    with torch.cuda.graph(first := torch.cuda.CUDAGraph()):
        y = x * 2 + 1
    compiled = torch.compile(lambda t: t.sin() + 1, mode="reduce-overhead")
    for _ in range(3):
        compiled(x)
    with pytest.raises(millpond.InstallError, match="torch.compiler.reset"):
        millpond.install()
    torch.compiler.reset()
    start_late()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 28)
        total = used_aside.sum()
    used_aside.record_stream(side)
    with torch.cuda.graph(second := torch.cuda.CUDAGraph(), pool=first.pool()):
        z = y + 1
        del used_aside
    with torch.cuda.graph(third := torch.cuda.CUDAGraph()):
        w = z * 3
    assert is_pooled(w.data_ptr()) and not is_pooled(z.data_ptr())
    first.replay()
    del first
    torch.cuda.empty_cache()
    second.replay(); third.replay(); torch.cuda.synchronize()
    assert torch.equal(w, (x * 2 + 2) * 3) and total.item() == 1 << 24
    for _ in range(3):
        assert torch.allclose(compiled(x), x.sin() + 1)
    assert sent.untyped_storage()._share_cuda_()[2] == sent.nbytes
    """
    run(Machine(), TORCH, source, PYTORCH_CUDA_ALLOC_CONF=settings)


@needs_cupy
def test_cupys_old_arrays_stay_with_its_pool(machine):
    source = """
    import cupy
    pool = cupy.get_default_memory_pool()
    old = cupy.empty(64 * MIB, "uint8")
    cupy.empty(256 * MIB, "uint8")
    start_late("CuPy's 64.00 MiB of arrays")
    assert pool.total_bytes() == 64 * MIB
    new = cupy.empty(16 * MIB, "uint8")
    assert is_pooled(new.data.ptr) and not is_pooled(old.data.ptr)
    assert pool.used_bytes() == 80 * MIB
    del old, new
    pool.free_all_blocks()
    assert pool.total_bytes() == 0
    """
    run(machine, source)


@needs_cupy
def test_cupy_gets_what_its_old_arrays_leave_when_the_card_is_full(simulated):
    source = """
    import cupy
    old = cupy.empty(3072 * MIB, "uint8")
    start_late()
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2048 * MIB, "uint8")
    del old
    assert is_pooled((new := cupy.empty(2048 * MIB, "uint8")).data.ptr)
    """
    run(simulated, source)


@needs_cupy
@pytest.mark.gpu
@pytest.mark.parametrize("tap", ["watch", "off"])
def test_after_a_late_start_other_threads_do_not_ruin_a_capture_on_an_earlier_stream(tap):
    source = """
    import concurrent.futures, cupy
    x, (stream, other) = cupy.ones(MIB), (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    x += 1
    cupy.cuda.Device().synchronize()
    start_late()
    def churn():
        for size in range(1, 30):
            with (other, cupy.cuda.Stream.null)[size % 2]:
                cupy.empty(size * 16 * MIB, "uint8")
    with stream, concurrent.futures.ThreadPoolExecutor() as threads:
        stream.begin_capture()
        x += 1
        threads.submit(churn).result()
        stream.end_capture().launch()
        assert x.max().item() == 3
    """
    run(Machine(), source, MILLPOND=f"native={tap}")


def test_numbas_old_arrays_stay_with_its_manager(machine):
    pytest.importorskip("numba.cuda")
    source = """
    from numba import cuda
    old = cuda.device_array(64 * MIB, "uint8")
    cuda.device_array(MIB, "uint8")
    context = cuda.current_context()
    earlier = context.memory_manager
    assert len(earlier.deallocations) == 1
    start_late("Numba's arrays")
    assert len(earlier.deallocations) == 0
    new = cuda.device_array(MIB, "uint8")
    assert is_pooled(new.gpu_data.handle) and not is_pooled(old.gpu_data.handle)
    context.reset()
    assert not earlier.allocations and not earlier.deallocations
    assert millpond.stats(0).live_bytes == 0
    """
    run(machine, source)


def test_a_jax_that_has_started_keeps_its_pool_and_its_streams_count_as_unseen(simulated):
    pytest.importorskip("jax")
    source = """
    import jax, types
    devices, unseen = [types.SimpleNamespace(local_hardware_id=1)], []
    client = types.SimpleNamespace(local_devices=lambda: devices, device_count=lambda: 1)
    jax._src.xla_bridge._backends["cuda"] = client
    millpond._native.begin_unkept_use = unseen.append
    start_late("JAX keeps its own pool")
    assert unseen == [1]
    jax._src.xla_bridge._backends.clear()
    """
    run(simulated, source)


@pytest.mark.gpu
def test_a_real_jax_computes_on_after_a_late_start():
    source = """
    import jax.numpy
    old = jax.numpy.arange(8)
    start_late("JAX keeps its own pool")
    assert millpond.convert(old * 2, "torch").sum().item() == 56
    """
    run(Machine(), source, XLA_PYTHON_CLIENT_PREALLOCATE="false")
