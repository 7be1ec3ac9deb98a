"""`millpond top`: the table of `ps`, kept up to date."""

import argparse
import contextlib
import importlib.util
import sys
import time
from typing import Any

from . import processes

_SHORTEST_INTERVAL = 0.1
_LONGEST_INTERVAL = 3600


def add_to(commands: Any) -> None:
    parser = commands.add_parser("top", help="show what ps shows, live; Ctrl-C ends it")
    parser.add_argument(
        "--interval", metavar="SECONDS", type=float, default=1, help="between updates; by default 1"
    )
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    if not _SHORTEST_INTERVAL <= options.interval <= _LONGEST_INTERVAL:
        raise ValueError(f"--interval is from {_SHORTEST_INTERVAL} to {_LONGEST_INTERVAL} seconds")
    if importlib.util.find_spec("rich") is None:
        raise ValueError("it needs the package rich: run `pip install rich`, or use `millpond ps`")
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        raise ValueError("it needs a terminal that can be redrawn: use `millpond ps`")
    live = Live(console=console, screen=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while True:
            live.update(_screen(processes.rows()), refresh=True)
            time.sleep(options.interval)
    return 0


def _screen(rows: list[processes.Row]) -> Any:
    """Every cell is a Text, since rich would read a plain string as markup."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    heading = Text(f"millpond top at {time.strftime('%X')}. Ctrl-C ends it.\n", style="dim")
    if not rows:
        return Group(heading, Text(processes.NOBODY))
    columns = processes.columns(rows)
    table = Table(box=None, expand=True, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(
            Text(column.title),
            justify="right" if column.is_number else "left",
            no_wrap=column.is_number or column is columns[-1],
            ratio=1 if column is columns[-1] else None,
        )
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*map(Text, cells))
    return Group(heading, table)
