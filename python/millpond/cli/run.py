"""`millpond run`: start any command, with every Python process under it on the pool."""

import argparse
import os
import signal
import sys
from pathlib import Path
from typing import Any

from .. import _native
from ..memory.controls import parse_limit
from ..memory.reports import record
from ..startup.lending import Lending
from ..startup.run_options import Launch
from .commands import CommandNotFound, resolve, split_options

_WITH_VALUES = ("--limit", "--spill", "--record", "--dump", "--keep", "--patience")
_SWITCHES = ("--stacks", "--report", "--check", "--leaks", "--lend", "-h", "--help")
LIMIT_HELP = "the most to hold per device, as in 20GiB or 80%%"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or any command on the pool",
        usage="millpond run [OPTIONS] COMMAND|SCRIPT|-m MODULE [ARGS]",
        allow_abbrev=False,
    )
    parser.add_argument("--limit", metavar="SIZE", help=LIMIT_HELP)
    parser.add_argument(
        "--spill",
        metavar="SIZE",
        help="keep up to this much on the host if the job does not fit, as in 40GiB or 50%%",
    )
    parser.add_argument("--report", action="store_true", help="print the peaks at exit")
    parser.add_argument("--leaks", action="store_true", help="name the lines that keep growing")
    parser.add_argument("--dump", metavar="FOLDER", help="write out-of-memory reports there")
    parser.add_argument("--record", metavar="FILE", help="write every allocation to this file")
    parser.add_argument("--stacks", action="store_true", help="record the Python stacks too")
    parser.add_argument("--check", action="store_true", help="poison freed blocks, guard live ones")
    parser.add_argument("--lend", action="store_true", help="lend idle memory to other processes")
    parser.add_argument("--keep", metavar="SIZE", help="never lend below this much per device")
    parser.add_argument("--patience", metavar="SECONDS", type=float, help="wait for a full GPU")
    parser.set_defaults(main=main)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    if words[:1] != ["run"]:
        return words, []
    return split_options(words, _WITH_VALUES, _SWITCHES)


def main(options: argparse.Namespace) -> int:
    if options.record is not None and _is_program(options.record):
        raise ValueError(f"--record would overwrite {options.record}: name a file to record to")
    if options.stacks and options.record is None:
        raise ValueError("--stacks needs --record FILE")
    is_lending = options.lend or "lend" in os.environ.get("MILLPOND", "").lower()
    if options.keep is not None and not is_lending:
        raise ValueError("--keep needs --lend")
    # Python would carry on past a bad setting or path that it met at start-up.
    _native.is_enabled()
    settings = ["on", os.environ.get("MILLPOND"), "check" if options.check else None]
    settings += ["leaks" if options.leaks else None, _dump_setting(options.dump)]
    lending = Lending(options.lend or None, options.keep, options.patience)
    lending.apply()  # Raises now if MILLPOND rules these options out.
    settings += [limit_setting(options.limit), *lending.as_settings()]
    settings.append(limit_setting(options.spill, "spill"))
    try:
        command = resolve(options.program)
    except CommandNotFound as error:
        return _refuse(error, 127)
    if options.record is not None:
        with record(options.record):
            options.record = os.path.abspath(options.record)
    launch = Launch(os.getpid(), options.report, options.record, options.stacks)
    environment = {**pooled_environment(settings), **launch.as_environment()}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        return _refuse(f"cannot start {command[0]!r}: {error.strerror}", 126)


def limit_setting(limit: str | None, name: str = "limit") -> str | None:
    parse_limit(limit)
    return None if limit is None else f"{name}={limit}"


def _dump_setting(folder: str | None) -> str | None:
    if folder is None:
        return None
    folder = os.path.expanduser(folder)
    if not folder.strip() or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise ValueError(
            f"--dump needs a folder, and {folder!r} is {'a file' if folder.strip() else 'empty'}"
        )
    path = os.path.abspath(folder)
    if "," in path:
        raise ValueError(f"--dump cannot take {path!r}: a comma would end the setting")
    return f"dump={path}/"  # The slash keeps any spaces at the end.


def pooled_environment(settings: list[str | None]) -> dict[str, str]:
    """Two things start millpond, since a command may replace either: `on`, and PYTHONPATH."""
    paths = [str(Path(__file__).parents[1] / "bootstrap"), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        "MILLPOND": ",".join(filter(None, settings)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _is_program(name: str) -> bool:
    if name.endswith((".py", ".sh")):
        return True
    if not os.path.isfile(name):
        return False
    with open(name, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


def _refuse(reason: object, status: int) -> int:
    """The statuses are a shell's."""
    print(f"millpond run: {reason}", file=sys.stderr)
    return status
