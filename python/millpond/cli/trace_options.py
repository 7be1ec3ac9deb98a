"""The arguments that name a trace."""

import argparse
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
    name = options.device
    if name is None:
        return Trace(options.trace)
    return Trace(options.trace, devices.parse(f"cuda:{name}" if name.isdecimal() else name))
