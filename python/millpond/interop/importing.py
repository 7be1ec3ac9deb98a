"""Telling an array's producer which library asks for it, since DLPack names only a stream."""

import threading


class _Importer(threading.local):
    library = 0
    """The number of the library whose `from_dlpack` is running on this thread, or 0."""


importer = _Importer()

ordering_types: set[type] = set()
"""GPU arrays whose `__dlpack__` orders the whole hand-over, so that the importer need not."""
