"""`millpond compare`: a command's time and GPU memory, with and without millpond."""

import argparse
import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from ..base.sizes import in_units
from ..libraries.torch import shim_build
from ..startup.run_options import Launch
from . import gpu_memory
from .commands import resolve, split_options
from .run import LIMIT_HELP, limit_setting, pooled_environment

_SAMPLING_SECONDS = 0.01
_SETTLING_SECONDS = 3
_STOPPING_SECONDS = 5
_NOISE = 32 << 20  # A CUDA context alone takes more.
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # The first that is set wins.


@dataclasses.dataclass
class _Run:
    status: int
    seconds: float
    peaks: list[int]
    """For each GPU."""
    has_leftovers: bool


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="measure a command with and without millpond",
        usage="millpond compare [OPTIONS] COMMAND|SCRIPT|-m MODULE [ARGS]",
        allow_abbrev=False,
    )
    parser.add_argument("--limit", metavar="SIZE", help=f"for millpond's run: {LIMIT_HELP}")
    parser.add_argument(
        "--repeat", metavar="N", type=int, default=1, help="give the best time of N runs of each"
    )
    parser.set_defaults(main=main)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    return split_options(words, ("--limit", "--repeat"), ("-h", "--help"))


def main(options: argparse.Namespace) -> int:
    if options.repeat < 1:
        raise ValueError(f"--repeat is 1 or more, not {options.repeat}")
    _native.is_enabled()  # Refuses a bad setting.
    settings = [os.environ.get("MILLPOND"), "on", limit_setting(options.limit)]
    command = resolve(options.program)
    gpus = gpu_memory.gpus()
    _build_the_shim()
    with tempfile.TemporaryDirectory() as folder:
        witness = Path(folder, "started")
        pooled = pooled_environment(settings) | Launch(witness=str(witness)).as_environment()
        environments = {
            "stock": _unpooled_environment(expands=False),
            "expandable segments": _unpooled_environment(expands=True),
            "millpond": pooled,
        }
        runs: dict[str, list[_Run]] = {name: [] for name in environments}
        for _ in range(options.repeat):
            for name, environment in environments.items():
                print(f"millpond compare: running on {name}", file=sys.stderr, flush=True)
                runs[name].append(_measure(command, environment, gpus))
        was_pooled = witness.exists()
    print(*_table(runs), *_notes(runs, was_pooled), sep="\n")
    return int(not was_pooled or any(map(_failure, runs.values())))


def _build_the_shim() -> None:
    """So that no run's time includes that. If it fails, millpond's run will say why."""
    with contextlib.suppress(shim_build.ShimError, OSError):
        if shim_build.has_cuda():
            shim_build.find_or_build(Path(_native.__file__).parent)


def _unpooled_environment(expands: bool) -> dict[str, str]:
    """`off` also stops a program's own call of `install`."""
    environment = {**os.environ, "MILLPOND": "off"}
    name = next(filter(environment.__contains__, _TORCH_VARIABLES), _TORCH_VARIABLES[0])
    parts = environment.pop(name, "").split(",")
    others = [part for part in parts if part and not re.match(r"\s*expandable_segments\s*:", part)]
    if expands:
        others.append("expandable_segments:True")
    if others:
        environment[name] = ",".join(others)
    return environment


def _measure(command: list[str], environment: dict[str, str], gpus: range) -> _Run:
    gauges, peaks = [gpu_memory.Gauge(gpu) for gpu in gpus], [0] * len(gpus)
    began = time.monotonic()
    with _started(command, environment) as poll:
        while (status := poll()) is None:
            peaks = [max(peak, gauge.read()) for peak, gauge in zip(peaks, gauges, strict=True)]
            time.sleep(_SAMPLING_SECONDS)
        seconds = time.monotonic() - began
    return _Run(status, seconds, peaks, not _settles(gauges))


@contextlib.contextmanager
def _started(command: list[str], environment: dict[str, str]) -> Iterator[Callable[[], int | None]]:
    """Gives a function that polls for the status. The command does not outlive the scope."""
    heard: list[int] = []  # A handler that raised could lose a process that has just been made.
    handlers = {
        number: signal.signal(number, lambda number, _frame: heard.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=2)

    def poll() -> int | None:
        status = process.poll()
        if heard:
            sys.exit(128 + heard[0])
        return status

    try:
        yield poll
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOPPING_SECONDS)
        process.kill()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _settles(gauges: list[gpu_memory.Gauge]) -> bool:
    """Wait for the driver to take the memory back, since the next run counts from there."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while any(gauge.read() > _NOISE for gauge in gauges):
        if time.monotonic() > deadline:
            return False
        time.sleep(_SAMPLING_SECONDS)
    return True


def _failure(runs: list[_Run]) -> str:
    status = next((run.status for run in runs if run.status), 0)
    if status < 0:
        return f"failed: ended by signal {-status}"
    return f"failed with status {status}" if status else ""


def _used_gpus(runs: dict[str, list[_Run]]) -> list[int]:
    every = [run for some in runs.values() for run in some]
    return sorted({gpu for run in every for gpu, peak in enumerate(run.peaks) if peak > _NOISE})


def _table(runs: dict[str, list[_Run]]) -> list[str]:
    gpus = _used_gpus(runs)
    lines = [f"{'':19}{'time':>11}" + "".join(f"{f'peak on GPU {gpu}':>16}" for gpu in gpus)]
    for name, some in runs.items():
        seconds = min(run.seconds for run in some)
        peaks = "".join(f"{in_units(max(run.peaks[gpu] for run in some)):>16}" for gpu in gpus)
        lines.append(f"{name:19}{seconds:9.2f} s{peaks}  {_failure(some)}".rstrip())
    return lines


def _notes(runs: dict[str, list[_Run]], was_pooled: bool) -> list[str]:
    notes = []
    if any(map(_failure, runs.values())):
        notes.append("A failed run's figures are those up to its failure. Its output is above.")
    if not _used_gpus(runs):
        notes.append("No run used GPU memory.")
    if not was_pooled:
        notes.append(
            "millpond's run was on stock too: no Python in the command has millpond installed."
        )
    if any(run.has_leftovers for some in runs.values() for run in some):
        notes.append(
            "GPU memory stayed in use after a run. If another program took it, the peaks are wrong."
        )
    return notes
