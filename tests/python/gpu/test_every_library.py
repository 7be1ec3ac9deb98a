import importlib
import itertools
import json
import subprocess
import threading

import pytest
import torch

import millpond
from support import MIB, PROJECT, program

NAMES = ["torch", "cupy", "jax", "numba"]
COUNT = 1 << 20


@pytest.fixture
def libraries():
    for name in NAMES:
        pytest.importorskip(name)
    return importlib.import_module("support.each_library").LIBRARIES


@pytest.mark.starts_jax
@pytest.mark.parametrize("route", ["convert", "own call"])
@pytest.mark.parametrize(("producer", "consumer"), list(itertools.permutations(NAMES, 2)))
def test_an_array_dropped_while_another_library_reads_it(libraries, producer, consumer, route):
    writer, reader = libraries[producer](), libraries[consumer]()
    for value in (1, 2, 3):  # The first round loads the kernels.
        with writer.scope(), reader.scope():
            source = writer.slow_copy(writer.full(COUNT, value))
            taken = (
                millpond.convert(source, consumer) if route == "convert" else reader.take(source)
            )
            seen = reader.slow_copy(taken)
            del source, taken
            others = [writer.full(COUNT, 7) for _ in range(16)]
        values = millpond.convert(seen, "numpy", copy=True)
        assert (values.min(), values.max(), len(others)) == (value, value, 16)


IN_TURN = """
    import millpond; millpond.install()
    import gc, importlib.util, json, cupy, jax, torch
    from cuda import core
    from support.each_library import LIBRARIES
    device = core.Device(); device.set_current()
    takers = {name: lambda n, own=kind(): own.full(n // 4, 1) for name, kind in LIBRARIES.items()}
    takers["cuda.core"] = lambda size: device.allocate(size, stream=device.default_stream)
    if importlib.util.find_spec("rmm"):
        import rmm
        takers["rmm"] = lambda size: rmm.DeviceBuffer(size=size)
    for take in takers.values():
        take(1024)
"""


@pytest.mark.exclusive
def test_every_library_in_turn_takes_8_of_12_gib(libraries):
    source = """
    cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] - (12 << 30))
    shares = []
    for name, take in [*takers.items()] * 2:
        array = jax.block_until_ready(take(8 << 30))
        shares.append(millpond.stats().by_library[name] >> 30)
        del array
    print(json.dumps(shares))
    """
    shares = json.loads(program(IN_TURN + source).stdout)
    assert shares == [8] * len(shares)
    assert len(shares) >= 10


def test_each_library_sees_its_own_out_of_memory_error(libraries):
    source = """
    import pytest
    from cuda.core._utils.cuda_utils import CUDAError
    from numba.cuda.cudadrv.driver import CudaAPIError
    errors = {"jax": jax.errors.JaxRuntimeError, "numba": CudaAPIError}
    errors |= {"cuda.core": CUDAError, "rmm": MemoryError}
    millpond.set_limit(1 << 30)
    for name in errors.keys() & takers.keys():
        with pytest.raises(errors[name], match="(?i)out.of.memory|Tried to allocate"):
            jax.block_until_ready(takers[name](2 << 30))
        jax.block_until_ready(takers[name](768 << 20))
    """
    program(IN_TURN + source)


JAX_JOB = """
    import json, millpond
    millpond.install()
    import jax, jax.numpy as jnp
    from millpond.libraries import jax as adapter
    {}
    gradient = jax.jit(jax.grad(lambda x: (x @ x).sum()))(jnp.ones((512, 512)))
    assert float(gradient[0, 0]) == 1024
    stats = millpond.stats()
    print(json.dumps([adapter.ADAPTER.mode, stats.by_library.get("jax", 0) >= 1 << 20]))
"""


@pytest.mark.parametrize(
    ("change", "environment", "mode", "warnings"),
    [
        ("", {}, "one pool", 0),
        ("", {"MILLPOND": "jax=cooperate"}, "cooperating", 0),
        ("adapter.PLUGIN = 'renamed.so'", {}, "cooperating", 1),
        ("", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, "left alone", 0),
    ],
)
def test_jax_is_pooled_or_says_why_not(libraries, change, environment, mode, warnings):
    result = program(JAX_JOB.format(change), **environment)
    assert json.loads(result.stdout) == [mode, mode == "one pool"]
    assert result.stderr.count("millpond could not") == warnings


def test_a_small_jax_array_takes_one_page_and_a_fraction_still_caps_jax(libraries):
    source = """
        import millpond; millpond.install()
        import jax, numpy, pytest
        array = jax.device_put(numpy.ones(1 << 18, "float32")).block_until_ready()
        assert 1 << 20 <= millpond.stats().held_bytes <= 16 << 20
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
            jax.numpy.ones(1 << 30).block_until_ready()
    """
    program(source, XLA_CLIENT_MEM_FRACTION="0.01")


@pytest.mark.exclusive
def test_a_cooperating_jax_is_trimmed_when_the_card_is_full(libraries):
    source = """
        import millpond; millpond.install()
        import cupy, jax, torch
        jax.numpy.ones(1), torch.ones(1, device="cuda")
        cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] - (12 << 30))
        jax.numpy.ones(2 << 30).block_until_ready()
        assert torch.cuda.mem_get_info()[0] < 5 << 30
        assert torch.ones(2 << 30, device="cuda")[-1].item() == 1
    """
    program(source, MILLPOND="jax=cooperate")


def test_numba_blocks_are_safe_on_a_stream_that_the_pool_does_not_keep(libraries):
    import cupy
    from numba import cuda

    numba = libraries["numba"]()
    numba.stream = cuda.external_stream(cupy.cuda.runtime.streamCreateWithFlags(1))
    for _ in range(2):
        seen = numba.slow_copy(numba.full(COUNT, 1))
        others = [libraries["numba"]().full(COUNT, 7) for _ in range(8)]
        cuda.synchronize()
        assert (seen.copy_to_host().max(), len(others)) == (1, 8)


def test_numba_touches_no_handle_that_is_only_wrapped_and_knows_a_blocks_size(libraries):
    from numba import cuda

    assert int(cuda.external_stream(0x12345678).handle) == 0x12345678
    assert cuda.cudadrv.driver.device_memory_size(cuda.device_array(10, "int32")) == 40


def test_cuda_core_frees_in_the_order_of_its_stream():
    core = pytest.importorskip("cuda.core")
    device = core.Device()
    device.set_current()
    stream = device.create_stream()
    target = torch.zeros(MIB, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        buffer = device.allocate(MIB, stream=stream)
        assert millpond.stats().by_library["cuda.core"] == MIB
        buffer.fill(1, stream=stream)
        millpond.sleep(0.05, stream)
        core.Buffer.from_handle(target.data_ptr(), MIB).copy_from(buffer, stream=stream)
        del buffer
        others = [torch.full((MIB,), 7, dtype=torch.uint8, device="cuda") for _ in range(8)]
        torch.cuda.synchronize()
        assert (target.max().item(), len(others)) == (1, 8)
    assert millpond.stats().by_library["cuda.core"] == 0


def test_an_rmm_buffer_is_handed_over_in_order():
    rmm = pytest.importorskip("rmm")
    stream, reader = rmm.pylibrmm.stream.Stream(), torch.cuda.Stream()
    for value in (1, 2):
        buffer = rmm.DeviceBuffer(size=MIB, stream=stream)
        assert millpond.stats().by_library["rmm"] == MIB
        with millpond.use_stream(stream):
            writable = torch.as_tensor(buffer, device="cuda")
            millpond.sleep(0.05)
            writable.fill_(value)
        with torch.cuda.stream(reader):
            tensor = torch.as_tensor(buffer, device="cuda")
            millpond.sleep(0.05)
            seen = tensor + 0
        del buffer, tensor, writable
        others = [rmm.DeviceBuffer.to_device(b"\x07" * MIB, stream) for _ in range(4)]
        torch.cuda.synchronize()
        assert seen.unique().tolist() == [value]
        del others


def test_tritons_scratch_comes_from_the_pool_on_any_thread():
    pytest.importorskip("triton")
    from support.triton_kernel import double

    source = torch.arange(1024.0, device="cuda").reshape(32, 32)
    target = torch.zeros_like(source)
    thread = threading.Thread(target=lambda: double[(1,)](source, target))
    thread.start()
    thread.join()
    assert target.equal(2 * source)
    assert millpond.stats().by_library["triton"] == 0


def test_thrust_sorts_with_the_cpp_resource(tmp_path):
    package = millpond.cmake_prefix()
    source, flags = PROJECT / "examples/cpp/thrust_sort.cu", ["-std=c++17", "-arch=native"]
    flags += [f"-I{package}/include", f"-L{package}/lib", f"-Xlinker=-rpath={package}/lib"]
    subprocess.run(["nvcc", *flags, source, "-lmillpond", "-o", tmp_path / "sort"], check=True)
    assert b"sorted" in subprocess.check_output(tmp_path / "sort")
