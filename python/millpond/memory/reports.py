"""Where the memory went: a report at any time, and recordings."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import _native
from ..streams import keepalive
from ..streams.current import device_index
from . import inspectors


class Report(str):
    """The text that `report` has shown."""

    _shown_in_cell: int | None = None

    def _repr_html_(self) -> str:
        import html  # At start-up, it would hide a program's own module of that name.

        return f"<pre>{html.escape(self)}</pre>"

    def _ipython_display_(self) -> None:
        """As a cell's result, it is not shown again."""
        shell = _ipython_shell()
        if self._shown_in_cell != shell.execution_count:
            self._shown_in_cell = shell.execution_count
            shell.display_pub.publish({"text/plain": str(self), "text/html": self._repr_html_()})

    def __repr__(self) -> str:
        return "<millpond report>"


def report(device: object = None) -> Report:
    """Print who holds the memory, and return that text. By default, of every device in use."""
    keepalive.collect()
    in_use = sorted(_native.devices_in_use()) if device is None else []
    text = Report("\n\n".join(map(describe, in_use or [device_index(device)])))
    if _ipython_shell() is None:
        print(text)
    else:
        text._ipython_display_()
    return text


def describe(device: int) -> str:
    return "\n".join([_native.report(device), *inspectors.describe(device)])


def _ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None


@contextlib.contextmanager
def record(path: str | os.PathLike[str], stacks: bool = False) -> Iterator[None]:
    """Write the live blocks, then every library's allocations and frees, to a new file."""
    name = os.fsencode(path)
    if b"\0" in name or name.lower().endswith((b".xz", b".gz")):
        raise ValueError(f"cannot record to {path!r}: it must be a plain file; compress it later")
    _native.start_recording(name, bool(stacks), False)
    try:
        inspectors.demand(is_recording=True, wants_stacks=bool(stacks))
        yield
    finally:
        try:
            inspectors.demand(is_recording=False, wants_stacks=False)
        finally:
            _native.stop_recording()
