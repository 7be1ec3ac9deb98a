"""`millpond run`: start an unchanged Python program, and its children, on the pool."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from .. import _native
from ..memory.reports import record
from ..startup.lending import Lending
from ..startup.run_options import Launch

_WITH_VALUES = ("--limit", "--record", "--keep", "--patience")
_SWITCHES = ("--stacks", "--report", "--check", "--lend", "-h", "--help")


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a Python program on the pool",
        usage="millpond run [OPTIONS] SCRIPT|-m MODULE [ARGS]",
        allow_abbrev=False,
    )
    parser.add_argument("--limit", metavar="SIZE", help="the most to hold per device, as in 20GiB")
    parser.add_argument("--report", action="store_true", help="print the peaks at exit")
    parser.add_argument("--record", metavar="FILE", help="write every allocation to this file")
    parser.add_argument("--stacks", action="store_true", help="record the Python stacks too")
    parser.add_argument("--check", action="store_true", help="poison freed blocks, guard live ones")
    parser.add_argument("--lend", action="store_true", help="lend idle memory to other processes")
    parser.add_argument("--keep", metavar="SIZE", help="never lend below this much per device")
    parser.add_argument("--patience", metavar="SECONDS", type=float, help="wait for a full GPU")
    parser.set_defaults(main=main)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Separate millpond's own arguments from the program's, which argparse must not see."""
    if words[:1] != ["run"]:
        return words, []
    end = 1
    while end < len(words) and words[end].partition("=")[0] in _WITH_VALUES + _SWITCHES:
        end += 2 if words[end] in _WITH_VALUES else 1
    return words[:end], words[end:]


def main(options: argparse.Namespace) -> NoReturn:
    if options.record is not None and options.record.endswith(".py"):
        raise ValueError(f"--record would overwrite {options.record}: name a file to record to")
    if not options.program:
        raise ValueError("name a script, or a module with -m")
    if options.stacks and options.record is None:
        raise ValueError("--stacks needs --record FILE")
    # Python would carry on past a bad setting or path that it met at start-up.
    _native.is_enabled()
    settings = [os.environ.get("MILLPOND"), "check" if options.check else None]
    if options.limit is not None:
        settings.append(f"limit={_native.parse_size(options.limit)}")
    lending = Lending(options.lend or None, options.keep, options.patience)
    lending.apply()  # It refuses what MILLPOND rules out.
    settings += lending.as_settings()
    if options.record is not None:
        with record(options.record):
            options.record = os.path.abspath(options.record)
    paths = [str(Path(__file__).parents[1] / "bootstrap"), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        **Launch(os.getpid(), options.report, options.record, options.stacks).as_environment(),
        "MILLPOND": ",".join(filter(None, settings)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    os.execve(sys.executable, [sys.executable, *options.program], environment)
