"""Either side dies in the middle of an exchange."""

import contextlib
import multiprocessing
import os
import random
import threading
import time
from pathlib import Path

import pytest

import millpond
from support.peers import Peer, eventually, read, shared_bytes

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
# The first step of a death: a process's sockets may close long before its GPU work stops.
HANG_UP = """
    import contextlib, socket, struct
    PEER = socket.SOL_SOCKET, socket.SO_PEERCRED
    def hang_up(pid):
        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_UNIX, 0) as link:
                other, *_ = struct.unpack("3i", link.getsockopt(*PEER, 12))
                if other == pid and "millpond-" in f"{link.getsockname()}{link.getpeername()}":
                    link.shutdown(socket.SHUT_RDWR)
    None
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


@pytest.mark.parametrize("another_notices_first", [False, True])
def test_a_write_that_lands_after_the_waits_ended_does_not_count(device, another_notices_first):
    source = """
        import threading
        stream, gate = millpond.new_stream(d), threading.Event()
        early = millpond.share(written_late([7], stream))
        stream.synchronize()
        late = millpond.empty(1, stream=stream)
        stream.enqueue(gate.wait)
        early, millpond.share(late, opens=2)
    """
    with Peer() as sender, Peer() as other:
        sender(HANG_UP)
        handles, waiting = sender(source, d=device), millpond.new_stream(device)
        early, late = (handle.open(waiting) for handle in handles)
        other("kept = handle.open()\nNone", handle=handles[1])
        sender("hang_up(pid)", pid=other.process.pid if another_notices_first else os.getpid())
        waiting.synchronize()
        for step in ("None", "gate.set(), stream.synchronize()"):
            sender(step)
            with pytest.raises(millpond.PeerGoneError, match="before it had finished"):
                read(late)
            assert read(early).tolist() == [7]


@pytest.mark.parametrize("step", [1, 2])
def test_a_copy_fails_if_the_sender_dies_while_it_waits(device, step):
    source = """
        import threading
        stream = millpond.new_stream(d)
        whole = millpond.convert(millpond.empty(8, stream=stream), library)
        view = millpond.asarray(whole[::step], stream)
        stream.enqueue(threading.Event().wait)
        millpond.share(view)
    """
    with Peer() as sender, Peer() as receiver:
        handle = sender(source, d=device, step=step, library="numpy" if device == "cpu" else "cupy")
        receiver("array = handle.open()\nNone", handle=handle)
        threading.Timer(0.5, sender.process.kill).start()
        with pytest.raises(millpond.PeerGoneError, match="before it had finished"):
            receiver("read(array)")


@pytest.mark.gpu
def test_a_receiver_that_is_slow_to_die_keeps_its_arrays():
    with Peer() as receiver:
        receiver(HANG_UP)
        handle = millpond.share(millpond.empty(1000, "uint8", device="cuda:0"))
        receiver("kept = handle.open()\nhang_up(pid)", handle=handle, pid=os.getpid())
        time.sleep(3)
        assert shared_bytes("cuda:0") == 1000
    eventually(lambda: shared_bytes("cuda:0") == 0)
