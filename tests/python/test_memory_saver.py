"""The interface of torch_memory_saver."""

import importlib.util
import textwrap

import pytest

from millpond.libraries.torch import shim_build
from support.machines import Machine

needs_torch = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
SAVER_SWITCHES = dict.fromkeys(
    ["TMS_INIT_ENABLE", "TMS_INIT_ENABLE_DISK_BACKUP", "TMS_RETAIN_CPU_BACKUP"], "1"
)


@needs_torch
def test_memory_saver_pauses_its_own_regions_and_backs_up_only_on_request(machine):
    source = """
        import torch
        from millpond.memory_saver import configure_subprocess, torch_memory_saver as saver
        def empty(): return torch.empty(4 * MIB, device="cuda")
        with configure_subprocess(), saver.region("weights", enable_cpu_backup=True):
            weights = empty()
            with saver.disable():
                outside = empty()
        with saver.region():
            cache = empty()
        saver.pause("never used")
        saver.pause()
        stats = millpond.stats(0)
        assert (stats.paused_bytes, stats.held_bytes) == (32 * MIB, 16 * MIB)
        assert saver.get_cpu_backup(weights).shape == weights.shape
        assert saver.get_cpu_backup(cache) is saver.get_cpu_backup(outside) is None
        saver.resume("default")
        assert millpond.stats(0).paused_by_tag == {"weights": 16 * MIB}
        saver.resume()
        assert millpond.stats(0).paused_bytes == millpond.stats("pinned").held_bytes == 0
    """
    machine.run(source)


@needs_torch
def test_memory_saver_follows_its_variables_and_backs_up_to_a_disk(machine, tmp_path):
    source = """
        import os, torch
        from millpond.memory_saver import torch_memory_saver as saver
        assert saver.retain_cpu_backup is True
        pytest.raises(ValueError, saver.region, enable_cpu_backup=True, enable_disk_backup=True)
        weights = torch.empty(4 * MIB, device="cuda")
        saver.pause()
        assert millpond.stats(0).held_bytes == millpond.stats("pinned").held_bytes == 0
        assert saver.get_cpu_backup(weights) is not None
        assert os.environ["TMS_DISK_BACKUP_DIR"] in open("/proc/self/maps").read()
        with saver.disable():
            torch.empty(64 * MIB, device="cuda")
        assert millpond.stats(0).held_bytes == 0
        saver.resume()
        assert millpond.stats(0).held_bytes == 16 * MIB
    """
    machine.run(source, TMS_DISK_BACKUP_DIR=str(tmp_path / "new"), **SAVER_SWITCHES)


@needs_torch
@pytest.mark.gpu
def test_memory_saver_can_be_disabled_during_a_capture(tmp_path):
    """PyTorch launches kernels to begin a capture, which the simulator cannot run."""
    source = """
        import torch
        from millpond.memory_saver import torch_memory_saver as saver
        weights = torch.empty(4 * MIB, device="cuda")
        saver.pause()
        saver.resume()
        with saver.cuda_graph(torch.cuda.CUDAGraph()), saver.disable():
            torch.ones(MIB, device="cuda")
    """
    Machine().run(source, TMS_DISK_BACKUP_DIR=str(tmp_path), **SAVER_SWITCHES)


@needs_torch
@pytest.mark.parametrize("order", ["package first", "millpond first"])
def test_the_real_memory_saver_gets_its_memory_back(machine, order):
    if importlib.util.find_spec("torch_memory_saver") is None:
        pytest.skip("needs torch_memory_saver")
    take = "from torch_memory_saver import torch_memory_saver as saver\n"
    source = """
        import torch, torch_memory_saver
        with torch_memory_saver.configure_subprocess(), saver.region(tag="cache"):
            cache = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        torch_memory_saver.torch_memory_saver.pause("cache")
        assert millpond.stats(0).held_bytes == 0 and saver._impl is None
        saver.resume()
        assert millpond.stats(0).held_bytes == 256 * MIB
    """
    machine.run(take + textwrap.dedent(source), before=take if order == "package first" else "")
