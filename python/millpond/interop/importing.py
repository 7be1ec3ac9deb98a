"""Telling an array's producer which library asks for it, since DLPack names only a stream."""

import threading
from collections.abc import Callable
from typing import Any

from .monkeypatch import Function


class _Importer(threading.local):
    library = 0
    """The number of the library whose `from_dlpack` is running on this thread, or 0."""


importer = _Importer()


def importing_for(library: int) -> Callable[[Function], Function]:
    def make(original: Function) -> Function:
        def from_dlpack(*args: Any, **kwargs: Any) -> Any:
            outer, importer.library = importer.library, library
            try:
                return original(*args, **kwargs)
            finally:
                importer.library = outer

        return from_dlpack

    return make
