"""Exits and forks."""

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
