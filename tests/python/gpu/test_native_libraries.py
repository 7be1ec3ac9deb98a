"""The driver tap on the real driver, with real libraries."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import program

START = """
    import ctypes, torch, millpond
    millpond.install()
    def fill_with_idle_memory():
        blocks = []
        try:
            while True:
                blocks.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            pass
    x = torch.eye(64).cuda()
    assert millpond._native.tap_info()[0] == "in force"
"""
NCCL = (
    "torch.distributed.init_process_group("
    "'nccl', store=torch.distributed.HashStore(), rank=0, world_size=1); "
    "torch.distributed.all_reduce(y := x)"
)


@pytest.mark.exclusive
@pytest.mark.parametrize("mode", ["watch", "pool"])
@pytest.mark.parametrize(
    "work",
    [
        pytest.param("y = x @ x", id="cuBLAS"),
        pytest.param("y = torch.linalg.cholesky(x)", id="cuSOLVER"),
        pytest.param("y = torch.conv2d(x[None], x[None, None, :1, :1])[0]", id="cuDNN"),
        pytest.param(NCCL, id="NCCL"),
    ],
)
def test_a_library_starts_on_a_card_full_of_idle_memory(mode, work):
    source = f"""
    fill_with_idle_memory()
    {work}
    assert torch.equal(y.cpu(), torch.eye(64))
    """
    program(START + source, MILLPOND=f"native={mode}")


@pytest.mark.exclusive
def test_a_kernel_with_large_stacks_starts_on_a_card_full_of_idle_memory():
    source = """
    import cupy
    code = '''extern "C" __global__ void deep(float* x, int index) {
        volatile float stack[1024];
        for (int i = 0; i < 1024; ++i) stack[i] = i;
        x[0] = stack[index];
    }'''
    fill_with_idle_memory()
    (kernel := cupy.RawKernel(code, "deep"))((1,), (1,), (x.data_ptr(), cupy.int32(7)))
    assert kernel.local_size_bytes >= 4096 and x[0, 0].item() == 7
    """
    program(START + source)


@pytest.mark.parametrize("mode", ["watch", "pool"])
def test_a_graph_is_captured_and_the_profiler_sees_its_kernels(mode):
    source = """
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        assert y.sum().item() == 64 * 65
    assert any("elementwise" in event.name for event in profile.events())
    """
    program(START + source, MILLPOND=f"native={mode}")


JOB = """
import torch
x = torch.ones(1 << 20, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    torch.ones(8 << 20, device="cuda")
print("sum", (x + x).sum().item())
"""


@pytest.mark.parametrize(
    ("tool", "verdict"),
    [
        ("ncu --clock-control none --metrics gpu__time_duration.sum", "reduce_kernel"),
        ("compute-sanitizer", "ERROR SUMMARY: 0 errors"),
    ],
)
def test_nvidias_tools_work_on_a_job(tmp_path, tool, verdict):
    if not shutil.which(name := tool.split()[0]):
        pytest.skip(f"needs {name}")
    (job := tmp_path / "job.py").write_text(JOB)
    command = [*tool.split(), sys.executable, "-m", "millpond", "run", job]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "sum 2097152.0" in result.stdout and verdict in result.stdout


@pytest.fixture(scope="module")
def static_runtime(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source = Path(__file__).parent / "programs/static_runtime.cu"
    library = tmp_path_factory.mktemp("native") / "libstatic_runtime.so"
    options = ["-arch=native", "-shared", "-Xcompiler=-fPIC", "-o", library]
    subprocess.run(["nvcc", *options, source], check=True)
    return str(library)


TURNS = {
    "a static runtime": "def take(size): assert native.take_and_give_back(c_size_t(size)) == 0",
    "drjit": """def take(size):
        import drjit, drjit.cuda
        drjit.eval(drjit.zeros(drjit.cuda.Float, size // 4))
        drjit.sync_thread()
        drjit.flush_malloc_cache()""",
}


@pytest.mark.exclusive
@pytest.mark.parametrize("mode", ["watch", "pool"])
@pytest.mark.parametrize("library", TURNS)
def test_four_libraries_each_take_8_of_12_gib_in_turn(static_runtime, library, mode):
    if library == "drjit":
        pytest.importorskip(library)
    source = f"""
    import cupy, jax.numpy as jnp
    from ctypes import c_size_t
    native = ctypes.CDLL({static_runtime!r})
    {TURNS[library]}
    turns = [
        lambda size: torch.ones(size, dtype=torch.uint8, device="cuda"),
        lambda size: cupy.ones(size, "uint8"),
        lambda size: jnp.ones((size >> 20, 1 << 18), "float32").block_until_ready().delete(),
    ]
    for turn in [*turns, take]:
        turn(1 << 20)
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (12 << 30), dtype=torch.uint8, device=0)
    for turn in turns:
        turn(8 << 30)
        assert torch.cuda.mem_get_info()[0] < 8 << 30
        take(8 << 30)
    """
    program(START + source, MILLPOND=f"native={mode}")


@pytest.mark.parametrize(
    ("mode", "before", "seen"),
    [
        ("watch", "", 1),
        ("pool", "", 1),
        pytest.param("off", "", 1, id="the fallback"),
        pytest.param("watch", "torch.cuda.is_available()", 1, id="a runtime that started first"),
        pytest.param("watch", "millpond._native.install_tap = int", 2, id="with neither"),
    ],
)
def test_a_librarys_own_stream_reads_a_dropped_tensor_intact(static_runtime, mode, before, seen):
    source = f"""
    import ctypes, torch, millpond
    {before}
    millpond.install()
    native, side = ctypes.CDLL({static_runtime!r}), torch.cuda.Stream()
    def filled(value): return torch.full((16 << 20,), value, dtype=torch.int32, device="cuda")
    def read(tensor, cycles):
        torch.cuda.synchronize()
        arguments = map(ctypes.c_size_t, (tensor.data_ptr(), result.data_ptr(), cycles))
        assert native.read_on_own_stream(*arguments) == 0
    result, tensor = filled(0), filled(1)
    read(tensor, 0)  # Loading a kernel may wait for the others.
    read(tensor, 10**9)
    del tensor
    with torch.cuda.stream(side):
        other = filled(2)
    torch.cuda.synchronize()
    print(result[0].item())
    """
    assert int(program(source, MILLPOND=f"native={mode}").stdout) == seen
