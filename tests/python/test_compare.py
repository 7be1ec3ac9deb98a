"""`millpond compare`, on a mock of NVML that reads its two GPUs' state from a file."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import command, shared_library

NVML = r"""
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>
struct Process { unsigned pid; unsigned long long used; };
static int number(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}
// Each line of the state has a GPU, a process and its MiB.
static std::vector<Process> on(long handle) {
  std::ifstream state(getenv("STATE"));
  std::vector<Process> found;
  for (unsigned long long gpu, pid, size; state >> gpu >> pid >> size;) {
    if (gpu == handle - 100) found.push_back({unsigned(pid), size << 20});
  }
  return found;
}
extern "C" {
int nvmlInit_v2() { return number("INIT", 0); }
const char* nvmlErrorString(int code) { return code == 9 ? "Driver Not Loaded" : "Not Supported"; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = number("COUNT", 2); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { *handle = 100 + index; return 0; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long* memory) {
  memory[2] = 500 << 20;  // The driver's own.
  for (const Process& process : on(handle)) memory[2] += process.used;
  std::ofstream(std::string(getenv("STATE")) + ".readings", std::ios::app) << '.';
  return number("MEMORY", 0);
}
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned* count, Process* processes) {
  *count = 0;
  for (Process process : on(handle)) {
    if (getenv("NO_SIZES")) process.used = ~0ull;
    processes[(*count)++] = process;
  }
  return number("LIST", 0);
}
int nvmlDeviceGetGraphicsRunningProcesses() { return 3; }
int nvmlDeviceGetHandleByUUID() { return 3; }
int nvmlDeviceGetUUID() { return 3; }
}
"""

JOB = """
import os, pathlib, sys, time
state = pathlib.Path(os.environ["STATE"])
readings = state.with_suffix(".readings")
def show(text):
    state.with_suffix(".new").write_text(text)
    state.with_suffix(".new").rename(state)
    seen = readings.stat().st_size
    while "7 " in text and readings.stat().st_size < seen + 6:
        time.sleep(0.01)
settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF"))
installation = sys.modules.get("millpond.startup.installation")
if installation and installation._requested:
    size = 1024
else:
    size = 2048 if "expandable_segments:True" in str(settings) else 3072
print("job", size, settings, os.environ["MILLPOND"])
before = state.read_text()
show(f"{sys.argv[1]} 1 7 {size}")  # 7 is its id in another namespace.
show(f"{before} 1 7 512")
show(before.replace("7 ", "8 "))
exec(sys.argv[2])
"""
PEAKS = [("stock", "3.00 GiB"), ("expandable segments", "2.00 GiB"), ("millpond", "1.00 GiB")]


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    Path(shared_library(NVML, folder)).rename(folder / "libnvidia-ml.so.1")
    return str(folder)


@pytest.fixture
def environment(nvml, tmp_path):
    (tmp_path / "state").write_text("1 42 1000")
    (tmp_path / "job.py").write_text(JOB)
    return {"LD_LIBRARY_PATH": nvml, "STATE": str(tmp_path / "state")}


@pytest.fixture
def compare(environment, tmp_path):
    return lambda *words, **more: command("compare", *words, cwd=tmp_path, **environment, **more)


def peaks(result):
    return re.findall(r"(?m)^([a-z ]+?) +[0-9.]+ s +([0-9.]+ GiB)", result.stdout)


@pytest.mark.parametrize(
    ("neighbour", "driver"),
    [
        ("1 42 1000", {}),
        ("1 42 5000", {}),
        ("", {}),
        ("1 42 1000", {"LIST": "3"}),
        ("1 42 1000", {"NO_SIZES": "1"}),
    ],
    ids=["steady neighbour", "it grows", "it ends", "no list of processes", "no sizes"],
)
def test_the_peak_is_the_commands_own(compare, neighbour, driver):
    result = compare("job.py", neighbour, "", **driver)
    assert peaks(result) == PEAKS
    assert result.stdout.splitlines()[0].split() == ["time", "peak", "on", "GPU", "1"]
    assert len(result.stdout.splitlines()) == 4


def test_each_run_keeps_the_users_other_settings(compare):
    words = ["--repeat=2", "--limit", "50%", sys.executable, "job.py", "1 42 1000", ""]
    settings = "expandable_segments:True,roundup_power2_divisions:[256:1,>:4]"
    result = compare(*words, PYTORCH_ALLOC_CONF=settings, MILLPOND="off,waits=on")
    assert re.findall(r"(?m)^job (.*)", result.stderr) == 2 * [
        "3072 roundup_power2_divisions:[256:1,>:4] off",
        "2048 roundup_power2_divisions:[256:1,>:4],expandable_segments:True off",
        f"1024 {settings} off,waits=on,on,limit=50%",
    ]


def test_a_failed_run_is_marked_and_the_others_go_on(compare):
    ending = "sys.exit(3) if size == 3072 else size == 2048 and os.kill(os.getpid(), 9)"
    result = compare("job.py", "1 42 1000", ending, status=1)
    assert peaks(result) == PEAKS
    _, stock, expandable, ours, note = result.stdout.splitlines()
    assert stock.endswith("failed with status 3")
    assert expandable.endswith("failed: ended by signal 9")
    assert ours.endswith("GiB")
    assert "up to its failure" in note


def test_memory_that_stays_in_use_is_noted(compare):
    result = compare("job.py", "1 42 1000", "size == 1024 and show('0 43 900')")
    assert "stayed in use after a run" in result.stdout


def test_a_command_that_never_meets_the_pool_or_a_gpu_is_noted(compare):
    result = compare("true", status=1)
    assert "No run used GPU memory" in result.stdout
    assert "no Python in the command has millpond" in result.stdout


@pytest.mark.parametrize(
    ("words", "driver", "text"),
    [
        (["job.py"], {"COUNT": "0"}, "no NVIDIA GPU to measure"),
        (["job.py"], {"INIT": "9"}, "nvmlInit_v2 says 'Driver Not Loaded'"),
        (["job.py"], {"MEMORY": "3"}, "cannot be measured here"),
        (["--repeat", "0", "job.py"], {}, "--repeat is 1 or more"),
        (["no-such-command"], {}, "no file or command named"),
        ([], {}, "name a script"),
    ],
)
def test_it_refuses_before_it_runs_anything(compare, words, driver, text):
    result = compare(*words, status=1, **driver)
    assert text in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_a_library_that_cannot_be_loaded_means_no_gpu(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()
    result = command("compare", "true", status=1, LD_LIBRARY_PATH=str(tmp_path))
    assert result.stderr.startswith("millpond compare: there is no NVIDIA GPU to measure")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_it_stops_the_command(environment, number):
    job = "echo started $$; exec sleep 200"
    words = [sys.executable, "-m", "millpond", "compare", "sh", "-c", job]
    with subprocess.Popen(words, env=os.environ | environment, stderr=subprocess.PIPE) as process:
        pid = next(int(line.split()[1]) for line in process.stderr if b"started" in line)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.gpu
@pytest.mark.exclusive
def test_a_real_jobs_tensor_shows_in_every_row():
    job = "import time, torch; x = torch.ones(1 << 30, device='cuda'); time.sleep(0.5)"
    sizes = [float(size.split()[0]) for _, size in peaks(command("compare", "-c", job))]
    assert len(sizes) == 3
    assert all(4 < size < 5.5 for size in sizes)
