"""Real processes that run what a test tells them to, and arrays that need no framework."""

import contextlib
import ctypes
import inspect
import multiprocessing
import os
import signal
import textwrap
import threading
import time
from multiprocessing import spawn
from pathlib import Path
from unittest import mock

import numpy as np

import millpond

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["numpy", "millpond"])


def written_late(values, stream, seconds=0.0):
    """A pooled array that gets these values once the stream has slept."""
    source = millpond.asarray(np.asarray(values))._copy(stream._device, 1)
    millpond.sleep(seconds, stream)
    return millpond.Array(source._copy(stream._device, stream.handle), stream)


def read(array):
    return millpond.convert(array, "numpy", copy=True)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def shared_bytes(device):
    return millpond.stats(device).shared_bytes


def is_mapped(address, device):
    if device != "cpu":
        millpond._native.enter_device(0)
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        if driver.cuMemRetainAllocationHandle(ctypes.byref(handle), ctypes.c_size_t(address)) != 0:
            return False
        return driver.cuMemRelease(handle) == 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(digits, 16) for digits in line.split()[0].split("-"))
        if begin <= address < end:
            return "memfd" in line
    return False


@contextlib.contextmanager
def ctrl_c_after(seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _serve(pipe, environment):
    os.environ.update(environment)
    names = {**globals(), "pipe": pipe}
    while True:
        try:
            source = pipe.recv()
        except EOFError:
            return
        try:
            names.update(pipe.recv())
            *statements, last = textwrap.dedent(source).strip().split("\n")
            exec("\n".join(statements), names)
            pipe.send((True, eval(last, names)))
        except Exception as error:
            pipe.send((False, error.with_traceback(None)))


class Peer:
    """`peer(source, **names)` runs statements there, and returns the value of the last line."""

    def __init__(self, **environment):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, environment), daemon=True)
        stock = inspect.unwrap(spawn.get_preparation_data)
        with mock.patch.object(spawn, "get_preparation_data", stock):  # It has installed nothing.
            self.process.start()
        theirs.close()

    def start(self, source, **names):
        self.pipe.send(source)
        self.pipe.send(names)

    def __call__(self, source, **names):
        self.start(source, **names)
        succeeded, result = self.pipe.recv()
        if not succeeded:
            raise result
        return result

    def exit(self):
        self.pipe.close()
        self.process.join(60)
        assert self.process.exitcode == 0

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        eventually(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")))

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.pipe.close()
        self.process.close()
