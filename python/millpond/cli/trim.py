"""`millpond trim`: make another process give back what is idle."""

import argparse
from typing import Any

from .. import _native
from ..base.sizes import in_units


def add_to(commands: Any) -> None:
    parser = commands.add_parser("trim", help="make a process give back its idle memory")
    parser.add_argument("pid", metavar="PID", type=int, help="as `millpond ps` shows it")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    if not 0 < options.pid < 2**31:
        raise ValueError(f"{options.pid} is not a process id")
    print(f"Process {options.pid} gave back {in_units(_native.trim_process(options.pid))}.")
    return 0
