"""`millpond ps`: who holds each GPU."""

import argparse
import json
import shutil
import sys
from typing import Any

from . import processes

_SHORTEST_COMMAND = 24


def add_to(commands: Any) -> None:
    parser = commands.add_parser("ps", help="list the processes on each GPU, and what they hold")
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    rows = processes.rows()
    if options.json:
        print(json.dumps(rows, indent=1))
    else:
        print(_table(processes.columns(rows)) if rows else processes.NOBODY)
    return 0


def _table(columns: list[processes.Column]) -> str:
    *figures, command = columns
    starts = ["  ".join(cells) for cells in zip(*map(_padded, figures), strict=True)]
    room = max(shutil.get_terminal_size().columns - len(starts[0]) - 2, _SHORTEST_COMMAND)
    ends = [
        text[: room if sys.stdout.isatty() else None] for text in [command.title, *command.cells]
    ]
    return "\n".join(f"{start}  {end}" for start, end in zip(starts, ends, strict=True))


def _padded(column: processes.Column) -> list[str]:
    cells = [column.title, *column.cells]
    width = max(map(len, cells))
    return [cell.rjust(width) if column.is_number else cell.ljust(width) for cell in cells]
