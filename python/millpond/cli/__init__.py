"""The `millpond` command."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import DeviceError
from . import compare, doctor, metrics, ps, replay, run, top, trim, view


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        prog="millpond", description="One GPU memory pool for every library in a process."
    )
    parser.add_argument("--version", action="version", version=f"millpond {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (run, compare, doctor, replay, view, ps, top, metrics, trim):
        command.add_to(commands)

    own, program = (compare if words[:1] == ["compare"] else run).split(words)
    options = parser.parse_args(own, argparse.Namespace(program=program))
    try:
        return int(options.main(options))
    except (ValueError, OSError, MemoryError, DeviceError) as error:
        print(f"millpond {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
