"""Either side is killed at a random point of a steady exchange: 8 seeds x 25 kills."""

import contextlib
import multiprocessing
import os
import random
import threading
from pathlib import Path

import pytest

from support.peers import Peer, eventually

SEND = """
    def send(pipe):
        streams = [millpond.new_stream(d) for _ in range(2)]
        for n in range(10**9):
            values = np.full(7 ** (n % 7), n)
            pipe.send((n, millpond.share(written_late(values, streams[n % 2], n % 3 * 0.001))))
            if n > 2: pipe.recv()
"""
RECEIVE = """
    def receive(pipe):
        recent = []
        while True:
            n, handle = pipe.recv()
            recent = [*recent[-2:], handle.open()]
            assert (read(recent[-1]) == n).all(), "wrong values"
            pipe.send(n)
"""
# The survivor is a process of its own, whose descriptors nothing else disturbs.
SURVIVE = """
    def survive(step, pipe):
        try: step(pipe)
        except (EOFError, OSError, millpond.PeerGoneError): pass
        pipe.close()
        millpond.cancel_shares()
"""


def sockets_of(process):
    links = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(descriptor))
    return sorted(link for link in links if "socket" in link or "memfd" in link or "pidfd" in link)


@pytest.mark.parametrize("seed", range(8))
def test_no_kill_hangs_or_leaks(device, seed):
    rng, definitions = random.Random(seed), SEND + RECEIVE + SURVIVE + "    None"
    warm_up = "read(millpond.share(written_late([1], millpond.new_stream(d))).open())"
    with Peer() as survivor:
        survivor(definitions, d=device), survivor(warm_up)
        before = sockets_of(survivor.process)
        for _ in range(25):
            with Peer() as victim:
                victim(definitions, d=device), victim(warm_up)
                roles, ends = rng.sample(["send", "receive"], 2), multiprocessing.Pipe()
                for peer, end in zip((victim, survivor), ends, strict=True):
                    peer("None", end=end)
                    end.close()
                victim.start(f"{roles[0]}(end)")
                killer = threading.Timer(rng.uniform(0, 0.25) ** 2, victim.process.kill)
                killer.start()
                survivor(f"survive({roles[1]}, end)")
                killer.join()
        eventually(lambda: survivor("shared_bytes(d), millpond.stats(d).live_bytes") == (0, 0))
        eventually(lambda: sockets_of(survivor.process) == before)
