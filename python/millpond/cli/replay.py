"""`millpond replay`: what the pool would hold for a trace, and whether that fits a limit."""

import argparse
import json
from typing import Any

from .. import _native
from ..base import devices
from ..base.sizes import in_units
from ..traces.player import Player
from ..traces.source import Trace
from . import trace_options


def add_to(commands: Any) -> None:
    parser = commands.add_parser("replay", help="play a trace of allocations; needs no GPU")
    trace_options.add_to(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--limit", metavar="SIZE", help="ask whether it fits, as in 24GiB")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    limit = _native.NO_LIMIT if options.limit is None else _native.parse_size(options.limit)
    trace = trace_options.trace_of(options)
    player = _played(trace, limit)
    result = player.result()
    if options.json:
        print(json.dumps(result))
        return 0
    live, held = result["peak_live_bytes"], result["peak_held_bytes"]
    if trace.device is not None:
        print(f"device        {devices.name_of(trace.device)}")
    print(f"peak live     {in_units(live)}")
    print(f"peak held     {in_units(held)}" + (f"  ({held / live:.3f} x live)" if live else ""))
    print(f"pages mapped  {result['pages_mapped']}")
    if player.largest_refusal is not None:
        print(
            f"The job itself was refused {in_units(player.largest_refusal)}, which is left out. "
            "If that stopped it, it needs more than this."
        )
    elif not live:
        print("The trace allocates nothing.")
    elif options.limit is not None:
        print(f"It fits in {in_units(limit)}. The CUDA context needs room beside that.")
    return 0


def replay(trace: Trace) -> dict[str, int]:
    return _played(trace, _native.NO_LIMIT).result()


def _played(trace: Trace, limit: int) -> Player:
    player = Player(limit)
    with trace.events() as events:
        for event in events:
            player.play(event)
    return player
