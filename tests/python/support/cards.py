"""Processes on one card, simulated or real, that allocate through the native module alone."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

import millpond
from millpond import _native

from . import MIB, simulation
from .peers import Peer, eventually

SIMULATED_CAPACITY = 4096 * MIB
SIMULATED_CONTEXT = 32 * MIB
_blocks = []


class Card:
    """Starts processes on a simulated GPU of their own, and kills them when it is closed."""

    def __init__(self, folder):
        self.folder = folder
        self._peers = contextlib.ExitStack()

    def environment(self, settings="", cards=("card",)):
        return {
            "MILLPOND": f"driver={simulation.simulator()},{settings}",
            "MILLPOND_SIM_CARDS": ":".join(str(self.folder / name) for name in cards),
        }

    def with_nvml(self, settings=""):
        """For a new interpreter, in which the simulator also stands in for NVML."""
        with contextlib.suppress(FileExistsError):
            (self.folder / "libnvidia-ml.so.1").symlink_to(simulation.simulator())
        paths = [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]
        return {**self.environment(settings), "LD_LIBRARY_PATH": ":".join(filter(None, paths))}

    def process(self, settings="", live=0, idle=0, **options):
        """It has this module's functions, and holds so many MiB."""
        peer = self._peers.enter_context(Peer(**self.environment(settings, **options)))
        peer(f"from {__name__} import *\nNone")
        if live + idle > 0:
            peer("hold(live), use(idle)", live=live, idle=idle)
        return peer

    def close(self):
        self._peers.close()


def answer(peer, seconds=30):
    """The result of what `peer.start` began."""
    assert peer.pipe.poll(seconds), "it hangs"
    succeeded, result = peer.pipe.recv()
    if not succeeded:
        raise result
    return result


def figures_of(peer):
    rows = _native.list_processes()
    return next((figures for pid, *_, figures in rows if pid == peer.process.pid), {})


def wait_until_waiting(peer):
    eventually(lambda: "awaited_bytes" in figures_of(peer), 30)


def socket_names(pid):
    """The names that this process has bound for its neighbours."""
    words = Path("/proc/net/unix").read_text(errors="replace").split()
    return {
        word for word in words if word.startswith("@millpond.") and word.split(".")[-2] == str(pid)
    }


# ---- For the processes on the card. Sizes are in MiB.


def hold(size, device=0, library="job"):
    if size > 0:
        _blocks.append(_native.allocate(device, size * MIB, 0, library))


def drop():
    _native.free(_blocks.pop())


def use(size, device=0):
    """Leaves that much idle."""
    if size > 0:
        hold(size, device)
        drop()


def churn():
    """A job that has freed this much gets no fitted pages until its next trim."""
    for _ in range(SIMULATED_CAPACITY // (16 * MIB)):
        use(16)


def fits(size, device=0):
    try:
        hold(size, device)
    except millpond.OutOfMemoryError:
        return False
    return True


def timed(function, *arguments):
    start = time.monotonic()
    return function(*arguments), time.monotonic() - start


def held(device=0):
    return _native.held(device) // MIB


def driver():
    return ctypes.CDLL(os.environ["MILLPOND"].split(",")[0].removeprefix("driver="))


def allocate_natively(size):
    driver().cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0)
    driver().cuCtxSetCurrent(context)
    assert driver().cuMemAlloc_v2(ctypes.byref(ctypes.c_size_t()), ctypes.c_size_t(size * MIB)) == 0


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
