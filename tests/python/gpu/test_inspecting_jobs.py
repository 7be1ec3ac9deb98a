"""Reports, recordings and the checking mode, under real libraries."""

import csv
import json
import re

import pytest
import torch

import millpond
from support import MIB, PROJECT, command

cupy = pytest.importorskip("cupy")

WORKLOADS = PROJECT / "benchmarks/workloads.py"
LARGE_JOBS = ["gpt2_varlen", "decode_growing_cache", "prefetch_streams", "pipeline_streams"]
LARGE_JOBS += ["many_streams", "fft_then_train"]
DROPPED_WHILE_READ = """
import millpond, torch
side = torch.cuda.Stream()
for _ in range(2):  # The first round loads the kernels, which may synchronise.
    x = torch.ones(1 << 20, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        millpond.sleep(0.2, side)
        total = x.sum()
    {remedy}
    del x
    torch.empty(1, device="cuda")
    side.synchronize()
print(total.item())
"""
OVERRUN = """
import cupy
fill = cupy.RawKernel('extern "C" __global__ void fill(int* x) { x[threadIdx.x] = 0; }', "fill")
x = cupy.empty(100, "int32")
fill((1,), (101,), (x,))
"""


@pytest.mark.parametrize(
    ("take", "error"),
    [
        (lambda: torch.empty(2**40, device="cuda"), torch.OutOfMemoryError),
        (lambda: cupy.empty(2**40), cupy.cuda.memory.OutOfMemoryError),
    ],
)
def test_a_librarys_out_of_memory_error_carries_the_report(take, error):
    held = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda"), cupy.empty(200 * MIB, "uint8")
    with pytest.raises(error, match=r"(?s)300\.00 MiB  torch.*200\.00 MiB  cupy.*Try: ") as caught:
        take()
    assert str(caught.value).count("\n") < 24
    assert millpond.stats().live_bytes >= sum(array.nbytes for array in held)


@pytest.mark.exclusive  # Beside other processes the driver is slow, so the pool saves less.
def test_a_recording_of_two_libraries_predicts_what_was_held(tmp_path):
    pytest.importorskip("torchvision")
    path = tmp_path / "job.csv"
    report = command("run", "--report", "--record", path, WORKLOADS, "fft_then_train").stderr
    rows = csv.DictReader(path.read_text().rstrip("\0").splitlines()[1:])
    assert {row["library"] for row in rows if row["op"] == "alloc"} == {"torch", "cupy"}
    held = float(re.search(r"Peaks: ([0-9.]+) GiB held", report)[1]) * 2**30
    predicted = json.loads(command("replay", path, "--json").stdout)["peak_held_bytes"]
    assert predicted == pytest.approx(held, rel=0.02)


@pytest.mark.parametrize(
    ("remedy", "total", "runs"), [("", "nan", 10), ("x.record_stream(side)", "1048576.0", 1)]
)
def test_a_missing_record_stream_becomes_nan(remedy, total, runs):
    for _ in range(runs):
        job = DROPPED_WHILE_READ.format(remedy=remedy)
        assert command("run", "--check", "-c", job).stdout == f"{total}\n"


def test_a_kernels_overrun_fails_the_run():
    for _ in range(10):
        errors = command("run", "--check", "-c", OVERRUN, status=70).stderr
        assert "byte 400 of a 400-byte block of cupy" in errors
        assert "<string>:4" in errors


def test_checking_raises_no_false_alarm_on_the_hazards():
    output = command("run", "--check", PROJECT / "benchmarks/hazards.py").stdout
    assert output.count("wrong in 0 of 10") == 9


@pytest.mark.parametrize("jobs", [LARGE_JOBS, ["small_ops"]], ids=["large", "small"])
def test_checking_raises_no_false_alarm_on_the_jobs(jobs):
    pytest.importorskip("torchvision")
    pytest.importorskip("transformers")
    output = command("run", "--check", WORKLOADS, *jobs).stdout
    assert [line.split()[0] for line in output.splitlines()] == jobs
    assert "nan" not in output
