"""A line on standard error that shows long work going on."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

QUIET_SECONDS = 2.0
_SECONDS_APART = {True: 0.2, False: 10.0}
"""On a terminal, and in a log."""
_ITEMS_APART = 4096


def shown_as(label: Callable[[int], str], items: Iterable[_Item]) -> Iterator[_Item]:
    """Pass the items on. `label` is given how many have gone by."""
    is_terminal = sys.stderr.isatty()
    due = time.monotonic() + QUIET_SECONDS
    erase = ""
    try:
        for count, item in enumerate(items):
            if count % _ITEMS_APART == 0 and time.monotonic() >= due:
                due = time.monotonic() + _SECONDS_APART[is_terminal]
                erase = "\r\x1b[K" if is_terminal else ""
                print(erase + label(count), end="" if erase else "\n", file=sys.stderr, flush=True)
            yield item
    finally:
        print(erase, end="", file=sys.stderr)
