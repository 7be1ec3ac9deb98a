"""`millpond replay`: play a trace through the real pool, with no memory behind it."""

import argparse
import json
from pathlib import Path
from typing import Any

from .. import _native, trace
from .._native import DRY
from ..errors import OutOfMemoryError
from .sizes import in_units

_MOST_STREAMS = 4096


def add_to(commands: Any) -> None:
    parser = commands.add_parser("replay", help="play a trace of allocations; needs no GPU")
    parser.add_argument("trace", type=Path, help="a .csv or .csv.xz file of op,id,bytes,stream")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--limit", metavar="SIZE", help="the most to hold, as in 20GiB")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    limit = _native.NO_LIMIT if options.limit is None else _native.parse_size(options.limit)
    result = replay(options.trace, limit)
    if options.json:
        print(json.dumps(result))
        return 0
    live, held = result["peak_live_bytes"], result["peak_held_bytes"]
    print(f"peak live     {in_units(live)}")
    print(f"peak held     {in_units(held)}" + (f"  ({held / live:.3f} x live)" if live else ""))
    print(f"pages mapped  {result['pages_mapped']}")
    return 0


def replay(path: Path, limit: int = _native.NO_LIMIT) -> dict[str, int]:
    _native.reset_dry()
    _native.set_limit(DRY, limit)
    streams = {"0": _native.LEGACY}
    blocks: dict[str, int] = {}
    for line, is_allocation, name, size, stream in trace.read(path):
        if (name in blocks) == is_allocation:
            fault = "allocated while it is live" if is_allocation else "freed while it is not live"
            raise trace.TraceError(path, line, f"block {name} is {fault}")
        if not is_allocation:
            _native.free(blocks.pop(name))
            continue
        if stream not in streams:
            if len(streams) == _MOST_STREAMS:
                raise trace.TraceError(path, line, f"a trace may have {_MOST_STREAMS} streams")
            streams[stream] = _native.create_stream(DRY)
        try:
            blocks[name] = _native.allocate(DRY, size, streams[stream], "millpond")
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{path}, line {line}: out of memory. {error}") from None
    stats = _native.stats(DRY)
    return {key: stats[key] for key in ("peak_live_bytes", "peak_held_bytes", "pages_mapped")}
