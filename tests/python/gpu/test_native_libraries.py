"""The driver tap on the real driver, with NVIDIA's own libraries."""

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
