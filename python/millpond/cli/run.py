"""`millpond run`: start an unchanged Python program, and its children, on the pool."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from .. import _native


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a Python program on the pool",
        usage="millpond run [--limit SIZE] SCRIPT|-m MODULE [ARGS]",
        allow_abbrev=False,
    )
    parser.add_argument("--limit", metavar="SIZE", help="the most to hold per device, as in 20GiB")
    parser.set_defaults(main=main)


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Separate millpond's own arguments from the program's, which argparse must not see."""
    if words[:1] != ["run"]:
        return words, []
    end = 1
    while end < len(words) and words[end].partition("=")[0] in ("--limit", "-h", "--help"):
        end += 2 if words[end] == "--limit" else 1
    return words[:end], words[end:]


def main(options: argparse.Namespace) -> NoReturn:
    if not options.program:
        raise ValueError("name a script, or a module with -m")
    _native.is_enabled()  # Python would carry on past a bad setting that it met at start-up.
    environment = dict(os.environ)
    if options.limit is not None:
        limit = _native.parse_size(options.limit)
        environment["MILLPOND"] = f"{environment.get('MILLPOND', '')},limit={limit}".lstrip(",")
    paths = [str(Path(__file__).parents[1] / "bootstrap"), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execve(sys.executable, [sys.executable, *options.program], environment)
