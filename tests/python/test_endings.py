"""Exits and forks."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import command, program

BUSY_THREADS = """
import threading, time, millpond
def work():
    stream = millpond.new_stream(device)
    while True:
        outside = millpond.asarray(bytearray(8), stream=stream if device == "cpu" else None)
        array = millpond.empty(8, stream=stream)
        stream.enqueue(lambda: None)
        stream.synchronize()
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
live = millpond.empty(1 << 20, stream=millpond.new_stream(device))
time.sleep(0.05)
"""
LIVE_GRAPH = """
import millpond; millpond.install()
import torch
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = torch.ones(1 << 20, device="cuda") * 2
graph.replay()
"""
# Each leaves one of the pool's threads in PyTorch, which aborts if Python ends a thread inside it.
BUSY_IN_TORCH = {
    "deleter": """
        for _ in range(1000):
            bytes(millpond.share(torch.from_dlpack(millpond.empty(8, device="cpu"))))
        millpond.cancel_shares()
    """,
    "owner": """
        class Owner(ctypes.c_uint8 * 8):
            def __del__(self):
                work()
        bytes(millpond.share(Owner.from_buffer(millpond.empty(8, device="cpu")), copy=False))
        millpond.cancel_shares()
        has_begun.wait()
    """,
    "host function": """
        millpond.new_stream("cpu").enqueue(work)
        has_begun.wait()
    """,
}
TORCH_WORK = """
import ctypes, threading, time, millpond, torch
has_begun = threading.Event()
def work():
    has_begun.set()
    end = time.monotonic() + 0.1
    while time.monotonic() < end:
        torch.ones(1000).sum()
"""
LOADER = """
import millpond, torch
from torch.utils.data import DataLoader
inherited = [millpond.empty(1 << 20, device={device!r})]
def collate(items):
    inherited.clear()
    return torch.tensor(items)
workers = dict(num_workers=2, multiprocessing_context="fork")
loader = DataLoader(range(100), 10, collate_fn=collate, **workers)
print(sum(batch.to({device!r}).sum().item() for batch in loader), len(inherited))
"""


def test_a_hundred_exits_with_live_arrays_and_busy_threads_are_silent(device):
    source = f"device = {device!r}" + ("" if device == "cpu" else LIVE_GRAPH) + BUSY_THREADS
    with ThreadPoolExecutor(2 if device == "cpu" else 10) as starters:
        results = starters.map(program, [source] * 100)
        assert [result.stdout + result.stderr for result in results] == [""] * 100


@pytest.mark.parametrize("ending", BUSY_IN_TORCH.values(), ids=BUSY_IN_TORCH)
def test_exit_lets_the_pools_threads_leave_another_library(ending):
    pytest.importorskip("torch")
    result = program(TORCH_WORK + textwrap.dedent(ending))
    assert result.stdout + result.stderr == ""


def test_a_host_function_that_never_returns_does_not_prevent_exit():
    result = program("""
        import threading, millpond
        has_begun = threading.Event()
        millpond.new_stream("cpu").enqueue(lambda: (has_begun.set(), threading.Event().wait()))
        has_begun.wait()
    """)
    assert result.stdout + result.stderr == ""


def test_forked_data_loader_workers_run(device):
    pytest.importorskip("torch")
    assert command("run", "-c", LOADER.format(device=device)).stdout == "4950 1\n"


def test_a_forked_child_can_drop_what_it_inherited(device):
    result = program(f"""
        import os, millpond
        stream = millpond.new_stream({device!r})
        inherited = millpond.empty(1 << 20, stream=stream)
        if os.fork() == 0:
            del inherited, stream
            try:
                print(millpond.empty(1, device={device!r}).device, flush=True)
            except millpond.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert ("cpu" if device == "cpu" else "fork") in result.stdout
    assert "Exception" not in result.stderr
