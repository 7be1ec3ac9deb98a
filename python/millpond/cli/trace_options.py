"""The arguments that name a trace."""

import argparse
import glob
import sys
from pathlib import Path

from ..base import devices
from ..traces.source import Trace


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        type=Path,
        help="a recording, a CSV of op,id,bytes,stream or id,lower,upper,size, an RMM log or a "
        "PyTorch snapshot; also as .xz or .gz",
    )
    parser.add_argument("--device", help="as in cuda:1 or cpu; by default the fullest GPU")


def trace_of(options: argparse.Namespace) -> Trace:
    _mention_other_processes(options.trace)
    name = options.device
    if name is None:
        return Trace(options.trace)
    return Trace(options.trace, devices.parse(f"cuda:{name}" if name.isdecimal() else name))


def _mention_other_processes(trace: Path) -> None:
    """Under a launcher or a shell script, the file that the user named may be empty."""
    found = trace.parent.glob(f"{glob.escape(trace.stem)}.*{glob.escape(trace.suffix)}")
    if others := sorted(
        str(file)
        for file in found
        if file.name.removeprefix(f"{trace.stem}.").removesuffix(trace.suffix).isdecimal()
    ):
        print(f"millpond: other processes may have recorded {', '.join(others)}", file=sys.stderr)
