"""`millpond view`: a trace as one offline page, or as a snapshot for PyTorch's viewer."""

import argparse
import io
from pathlib import Path
from typing import Any

from ..traces import page, snapshots
from ..traces.timeline import Timeline
from . import trace_options


def add_to(commands: Any) -> None:
    parser = commands.add_parser("view", help="show a trace as an HTML page; needs no GPU")
    trace_options.add_to(parser)
    parser.add_argument("-o", "--output", type=Path, help="by default TRACE.html, or TRACE.pickle")
    parser.add_argument(
        "--snapshot", action="store_true", help="write a file for pytorch.org/memory_viz instead"
    )
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    trace = trace_options.trace_of(options)
    output = options.output or Path(f"{trace.path}.{'pickle' if options.snapshot else 'html'}")
    if output.exists() and output.samefile(trace.path):
        raise ValueError(f"{output} is the trace itself: choose another output")
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: there is no folder {output.parent}")
    content = io.BytesIO()  # A bad trace must not cost the last good output.
    with trace.events() as events:
        if options.snapshot:
            snapshots.write(events, content)
        else:
            content.write(page.html(trace, Timeline(events)).encode(errors="replace"))
    output.write_bytes(content.getbuffer())
    print(output)
    return 0
