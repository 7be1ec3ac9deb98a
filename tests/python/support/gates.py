"""Holding streams busy until a test lets them go, so that no test depends on timing."""

import contextlib
import threading


@contextlib.contextmanager
def held(stream):
    """The stream does nothing until the block ends. A host that waits for it fails the test."""
    gate, timed_out = threading.Event(), threading.Event()
    stream.enqueue(lambda: gate.wait(20) or timed_out.set())
    try:
        yield
    finally:
        gate.set()
    assert not timed_out.is_set(), "the host waited for a stream that was held"
