"""Machines unlike the usual one, on the simulated driver."""

import pytest

from millpond.libraries.torch import shim_build
from support.simulation import simulated


def on_machine(source, driver=13000, rdma_pages_fail=False, all_pages_fail=False):
    return simulated(f"""
        import ctypes, millpond
        ctypes.CDLL("libcuda.so.1").simulate_machine({driver}, {rdma_pages_fail}, {all_pages_fail})
        {source}
    """)


@pytest.mark.parametrize(
    ("faults", "mode", "cause"),
    [
        ({}, "mapped pages\n", None),
        ({"rdma_pages_fail": True}, "mapped pages\n", "without the flag for RDMA"),
        ({"all_pages_fail": True}, "cuMemAlloc;", "so the pool uses cuMemAlloc"),
    ],
)
def test_doctor_tries_each_gpu_and_names_its_mode(faults, mode, cause):
    source = "from millpond.cli import doctor; assert doctor._examine(0)"
    output = on_machine(source, **faults).stdout
    assert f"launching and freeing work\n  mode: {mode}" in output
    assert cause in output if cause else "on this machine" not in output


def test_doctor_says_when_a_gpu_cannot_allocate():
    source = (
        "from millpond.cli import doctor; millpond.set_limit(1, 0); assert not doctor._examine(0)"
    )
    assert "cuda:0 does not work: " in on_machine(source).stdout


@pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
def test_a_cuda_11_driver_leaves_the_libraries_alone():
    source = """millpond.install()
        import torch
        tensor = torch.empty(1024, device="cuda")
        assert torch.cuda.memory_allocated() == 4096
        assert not millpond._native.has_started_driver()"""
    assert "leaves torch alone: the driver is for CUDA 11" in on_machine(source, 11080).stderr
