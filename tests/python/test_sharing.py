import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import millpond
from support import MIB, PROJECT, program, python
from support.gates import held
from support.peers import Peer, ctrl_c_after, eventually, read, shared_bytes, written_late

pytestmark = pytest.mark.usefixtures("fresh_pool")


@pytest.fixture
def peer():
    with Peer() as made:
        yield made


@pytest.fixture
def stream(device):
    yield millpond.new_stream(device)
    millpond.cancel_shares()
    eventually(lambda: shared_bytes(device) == 0)


def on_device(values, device):
    tensor = millpond.convert(millpond.empty(values.shape, values.dtype, device=device), "torch")
    return tensor.copy_(values)


def test_both_sides_see_one_memory(device, stream, peer):
    tensor = on_device(torch.arange(6.0), device)
    assert peer("a = h.open()\n(a.device, read(a).sum())", h=millpond.share(tensor)) == (device, 15)
    tensor.add_(1).sum().item()
    assert peer("read(a).sum()") == 21
    peer("import torch\ntorch.from_dlpack(a).zero_().sum().item()")
    assert not tensor.any()


def test_the_receiver_waits_for_the_writes_and_no_host_does(device, stream, peer):
    peer("read(h.open())", h=millpond.share(written_late([1], stream, 0.05)))  # Loads the kernels.
    source = written_late(np.full(1000, 7), stream)
    with held(stream):
        handle = millpond.share(millpond.Array(source._copy(stream._device, stream.handle), stream))
        peer("s = millpond.new_stream(d)\na = h.open(s)\nNone", h=handle, d=device)
        peer("done = []\ns.enqueue(lambda: done.append(1))\ntime.sleep(0.1)")
        assert peer("done") == []
    assert peer("read(a).sum()") == 7000


def test_not_even_the_first_share_or_open_waits_for_a_stream(device, peer):
    hold = """
        import threading
        s, gate, timed_out = millpond.new_stream(d), threading.Event(), []
        x = millpond.empty(8, stream=s)
        s.enqueue(lambda: gate.wait(10) or timed_out.append(1))
    """
    with Peer() as sender:
        sender(hold, d=device), peer(hold, d=device)
        peer("a = h.open(s)\nNone", h=sender("millpond.share(x)"))
        for side in (sender, peer):
            assert side("gate.set()\ns.synchronize()\ntimed_out") == []


def test_opening_on_the_host_does_not_block_but_reading_does(peer):
    stream = millpond.new_stream("cpu")
    with held(stream):
        assert (
            peer("a = h.open()\nlen(a.safe_streams())", h=millpond.share(written_late([7], stream)))
            == 0
        )
        millpond.sleep(0.1, stream)
    assert peer("np.asarray(a).tolist()") == [7]


def test_the_sender_reuses_memory_only_after_the_receivers_work(device, stream, peer):
    handle = millpond.share(written_late(np.ones(MIB, "int8"), stream))
    source = """
        import threading
        s, gate = millpond.new_stream(d), threading.Event()
        a = h.open(s)
        s.enqueue(gate.wait)
        copy = millpond.Array(a._copy(s._device, s.handle), s)
        del a
        time.sleep(0.1)
    """
    peer(source, h=handle, d=device)
    others = [millpond.empty(MIB, "int8", stream=stream) for _ in range(8)]
    for other in others:
        millpond.convert(other, "torch").fill_(9)
    assert shared_bytes(device) == MIB
    assert peer("gate.set()\nread(copy).max()") == 1
    eventually(lambda: shared_bytes(device) == 0)


def test_views_small_arrays_and_stitched_ones_arrive_right(device, stream, peer):
    pieces = [millpond.empty(16 * MIB, "uint8", device=device) for _ in range(12)]
    del pieces[::2]
    mapped = millpond.stats(device).held_bytes
    stitched = on_device(torch.arange(10 * MIB), device)
    assert millpond.stats(device).held_bytes == mapped
    grid = on_device(torch.arange(24.0).reshape(2, 3, 4), device)
    small = [on_device(torch.full((n,), n), device) for n in range(50)]
    for view in (
        stitched,
        stitched[3 * MIB + 1 :: 1001],
        grid.permute(2, 0, 1)[1:],
        grid[1, 2, 3],
        *small,
    ):
        found = peer("read(h.open())", h=millpond.share(view, copy=False))
        assert torch.from_numpy(found).equal(view.cpu())


def test_negative_strides_and_the_read_only_mark_travel(peer):
    values = np.asarray(written_late(np.arange(5 * MIB), millpond.new_stream("cpu")))[::-MIB]
    values.flags.writeable = False
    found = peer(
        "a = h.open()\n(a.readonly, read(a).tolist())", h=millpond.share(values, copy=False)
    )
    assert found == (True, values.tolist())


def test_an_array_in_a_pipe_is_shared(device, stream, peer):
    array = written_late([1, 2], stream)
    assert peer("read(a).tolist()", a=array) == [1, 2]
    millpond.convert(array, "torch").add_(1).sum().item()
    assert peer("read(a).tolist()") == [2, 3]
    with pytest.raises(TypeError, match="share"):
        pickle.dumps(array)


def test_a_forked_child_may_use_what_it_inherits():
    program("""
        import multiprocessing, time, millpond, numpy, pytest
        from support.peers import read, written_late
        def check(handle, plain, on_stream):
            time.sleep(0.2)
            assert read(handle.open()).tolist() == [4] and numpy.asarray(plain).tolist() == [5]
            with pytest.raises(millpond.DeviceError, match="forked"):
                read(on_stream)
        stream = millpond.new_stream("cpu")
        arrays = written_late([5], millpond.CPUStream), written_late([6], stream, 0.1)
        child = multiprocessing.get_context("fork").Process(
            target=check, args=(millpond.share(written_late([4], stream)), *arrays)
        )
        child.start()
        child.join()
        assert child.exitcode == 0
    """)


def test_outside_memory_is_copied_unless_that_is_forbidden(peer):
    assert peer("read(h.open()).tolist()", h=millpond.share(np.arange(3))) == [0, 1, 2]
    with pytest.raises(BufferError, match="not the pool's"):
        millpond.share(np.arange(3), copy=False)


def test_own_pages_hold_nothing_else(device, stream, peer):
    before = millpond.stats(device)
    array = millpond.empty(100, "uint8", device=device, own_pages=True)
    millpond.convert(array, "torch").fill_(1)
    neighbour = on_device(torch.full((100,), 9, dtype=torch.uint8), device)
    whole_page = """
        a = h.open()
        place = a.ptr, a.__dlpack_device__(), a._type
        page = millpond._native.wrap(*place, [2 << 20], None, True, a, 1)
        (read(a).sum(), 9 in read(millpond.Array(page))[:4096])
    """
    assert peer(whole_page, h=millpond.share(array)) == (100, False)
    assert millpond.stats(device).live_bytes == before.live_bytes + 200
    peer.kill()
    del array, neighbour
    eventually(lambda: millpond.stats(device).live_bytes == before.live_bytes)
    millpond.trim()
    assert millpond.stats(device).held_bytes <= before.held_bytes


def test_own_pages_count_against_the_limit(device):
    millpond.set_limit(millpond.stats(device).held_bytes + 32 * MIB, device)
    millpond.empty(32 * MIB, "uint8", device=device)
    array = millpond.empty(32 * MIB, "uint8", device=device, own_pages=True)
    with pytest.raises(millpond.OutOfMemoryError):
        millpond.empty(1, "uint8", device=device, own_pages=True)
    assert array.ptr % (2 * MIB) == 0


def test_a_handle_opens_as_often_as_it_allows(device, stream, peer):
    array = written_late([5], stream)
    handle = millpond.share(array, opens=2)
    assert handle.open().ptr == array.ptr
    assert peer("read(h.open()).tolist()", h=handle) == [5]
    for open_again in (handle.open, lambda: peer("h.open()")):
        with pytest.raises(ValueError, match="stale"):
            open_again()
    with pytest.raises(ValueError, match="not 0"):
        millpond.share(array, opens=0)


GIVING_UP = {
    "cancel": lambda handle, peer: (bytes(handle), handle.cancel(), handle.cancel()),
    "cancel there": lambda handle, peer: peer("h.cancel(), h.cancel()", h=handle),
    "cancel all": lambda handle, peer: (bytes(handle), millpond.cancel_shares()),
    "never sent": lambda handle, peer: None,
    "dropped there": lambda handle, peer: peer("h.open().shape", h=handle),
    "killed": lambda handle, peer: (peer("a = h.open()\nNone", h=handle), peer.kill()),
    "exit": lambda handle, peer: (peer("a = h.open()\nNone", h=handle), peer.exit()),
    "no descriptors": lambda handle, peer: peer(NO_DESCRIPTORS, h=handle),
}
NO_DESCRIPTORS = """
    import resource, pytest
    millpond.empty(1)
    files = [open(os.devnull) for _ in range(64)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files[-1].fileno() + 2,) * 2)
    with pytest.raises(millpond.DeviceError): h.open()
    None
"""


@pytest.mark.parametrize("give_up", GIVING_UP.values(), ids=GIVING_UP)
def test_the_sender_gets_its_bytes_back(device, stream, peer, give_up):
    before = millpond.stats(device).live_bytes
    handle = millpond.share(millpond.empty(MIB, "uint8", stream=stream))
    assert shared_bytes(device) == millpond.stats(device).live_bytes - before == MIB
    give_up(handle, peer)
    del handle
    eventually(lambda: shared_bytes(device) == 0)
    assert millpond.stats(device).live_bytes == before


@pytest.mark.parametrize("end", [Peer.exit, Peer.kill])
def test_what_a_senders_death_leaves(device, peer, end):
    source = """
        fast, slow = millpond.new_stream(d), millpond.new_stream(d)
        finished = written_late(np.arange(1000), fast)
        handles = [millpond.share(finished), millpond.share(finished)]
        fast.synchronize()
        unfinished = millpond.empty(1000, stream=slow)
        # It keeps its stream: under compute-sanitizer, destroying a blocked one never returns.
        import threading; slow.enqueue(lambda kept=slow: threading.Event().wait())
        [*handles, millpond.share(unfinished)]
    """
    first, unopened, last = peer(source, d=device)
    waiting = millpond.new_stream(device)
    finished, unfinished = first.open(), last.open(waiting)
    end(peer)
    waiting.synchronize()
    assert read(finished).tolist() == list(range(1000))
    uses = [read, millpond.asarray, millpond.share, lambda a: millpond.record_stream(a, waiting)]
    for use in (*uses, torch.from_dlpack, lambda a: millpond.convert(a, "torch")):
        with pytest.raises(millpond.PeerGoneError, match="before it had finished"):
            use(unfinished)
    with pytest.raises(millpond.PeerGoneError, match="has exited"):
        unopened.open()
    unopened.cancel()


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_write_that_the_senders_exit_skips_does_not_count_as_done(when):
    source = """if True:
        import atexit, sys, threading

        def share():
            print(bytes(millpond.share(array)).hex(), flush=True)

        @atexit.register  # Before the import, so it runs after millpond's own handler.
        def linger():
            gate.set()
            stream.synchronize()
            if sys.argv[1] == "during":
                share()
            print(flush=True)
            sys.stdin.read()

        import millpond
        stream, gate = millpond.new_stream("cpu"), threading.Event()
        array = millpond.empty(8, "uint8", stream=stream)
        stream.enqueue(gate.wait)
        stream.enqueue(lambda: print("the write ran", flush=True))
        if sys.argv[1] == "before":
            share()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source, when], **pipes) as sender:
        handle = millpond.Handle(bytes.fromhex(sender.stdout.readline()))
        assert sender.stdout.readline() == "\n"
        with pytest.raises(millpond.PeerGoneError, match="before it had finished"):
            read(handle.open())
    assert sender.returncode == 0


def test_a_senders_forked_child_does_not_hide_its_death(peer):
    source = """
        handle = millpond.share(np.ones(1))
        child = os.fork()
        if child == 0: time.sleep(60); os._exit(0)
        handle, child
    """
    handle, child = peer(source)
    try:
        peer.process.kill()
        eventually(lambda: not os.path.exists(f"/proc/{peer.process.pid}"))
        with pytest.raises(millpond.PeerGoneError, match="has exited"):
            handle.open()
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_stopped_sender_is_waited_for_until_ctrl_c(peer):
    first, second = peer("[millpond.share(np.full(1, n)) for n in (1, 2)]")
    peer.stop()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        first.open()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.1):
        first.cancel()
    threading.Timer(4.5, peer.resume).start()
    assert read(second.open()).tolist() == [2]
    eventually(lambda: peer("shared_bytes('cpu')") == 0)


def test_a_receiver_keeps_pages_mapped_until_their_sender_trims(device, peer):
    address = "a = h.open()\na.ptr"
    array = millpond.empty(64 * MIB, "uint8", device=device)
    whole = peer(address, h=millpond.share(array))
    peer("del a\nNone")
    time.sleep(1.5)
    assert peer("is_mapped(p, d)", p=whole, d=device)
    part = millpond.share(millpond.convert(array, "torch")[40 * MIB :])
    assert peer(address, h=part) == whole + 40 * MIB
    peer("del a\nNone")
    del array
    eventually(lambda: shared_bytes(device) == 0)
    millpond.trim()
    assert not peer("is_mapped(p + (32 << 20), d)")


def test_a_stopped_receiver_does_not_hold_up_a_trim_for_good(peer):
    address = peer("h.open().ptr", h=millpond.share(millpond.empty(64 * MIB, device="cpu")))
    eventually(lambda: shared_bytes("cpu") == 0)
    peer.stop()
    millpond.trim()
    peer.resume()
    eventually(lambda: not peer("is_mapped(p + (32 << 20), 'cpu')", p=address))


def test_arrays_on_ever_other_pages_and_addresses_arrive_right(device, peer):
    rng, kept = random.Random(1), {}
    peer("None", kept={})
    for value in range(60):
        size = rng.choice([1000, 3 * MIB, 16 * MIB, 40 * MIB])
        array = kept[rng.randrange(6)] = millpond.empty(size, "uint8", device=device)
        ends = millpond.convert(array, "torch")[:: size // 8].fill_(value)
        source = "kept[slot] = h.open()\nset(read(kept[slot]).tolist())"
        assert peer(source, h=millpond.share(ends), slot=rng.randrange(4)) == {value}
        if value % 7 == 0:
            millpond.trim()
    peer("kept.clear()")
    eventually(lambda: shared_bytes(device) == 0)


def sealed(data):
    checksum = 0xCBF29CE484222325
    for byte in data[:64]:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return millpond.Handle(data[:64] + checksum.to_bytes(8, "little"))


def test_a_damaged_handle_opens_nothing(peer):
    data, _ = map(bytes, peer("[millpond.share(np.full(1, n)) for n in (1, 2)]"))
    for length in range(len(data)):
        with pytest.raises(ValueError, match="truncated"):
            millpond.Handle(data[:length]).open()
    for index in range(len(data)):
        altered = data[:index] + bytes([data[index] ^ 3]) + data[index + 1 :]
        text = "not a millpond handle" if index < 4 else "has version" if index < 8 else "altered"
        with pytest.raises(ValueError, match=text):
            millpond.Handle(altered).open()
        if 24 <= index < 48:  # Another array's number, or a guessed token.
            with pytest.raises(ValueError, match="stale"):
                sealed(altered).open()
            sealed(altered).cancel()
    assert read(sealed(data).open()).tolist() == [1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
@pytest.mark.parametrize("receiver_checks", [True, False])
def test_another_user_gets_nothing(peer, receiver_checks):
    data = bytes(millpond.share(np.ones(1)))
    peer("import socket, struct\nos.setuid(65534)", data=data)
    if receiver_checks:
        with pytest.raises(ValueError, match="another user"):
            peer("millpond.Handle(data).open()")
    else:
        source = """
            link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.connect("\\0millpond-%x-%x" % struct.unpack("2Q", data[8:24]))
            try: link.send(struct.pack("2Q", 0, 1) + data); reply = link.recv(4096)
            except OSError: reply = b""
            reply
        """
        assert peer(source) == b""
    assert read(millpond.Handle(data).open()).tolist() == [1]


def test_ten_thousand_arrays_fit_under_1024_descriptors(device):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))"
    with Peer() as sender, Peer() as receiver:
        sender(limit), receiver(limit)
        source = """
            s = millpond.new_stream(d)
            [millpond.share(written_late(np.full(1000, n), s)) for n in range(10_000)]
        """
        receiver("arrays = [h.open() for h in handles]\nNone", handles=sender(source, d=device))
        assert receiver("[read(a)[-1] for a in arrays]") == list(range(10_000))
        receiver("arrays.clear()")
        eventually(lambda: sender("shared_bytes(d)") == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("backing", ["vmm", "malloc"])
def test_opening_may_be_a_receivers_first_use_of_the_gpu(library, backing):
    with Peer(MILLPOND=f"backing={backing}") as sender, Peer() as receiver:
        source = "millpond.share(written_late(np.arange(1 << 22), millpond.new_stream(), 0.5))"
        total = receiver(
            "int(millpond.convert(h.open(), name).sum())", h=sender(source), name=library
        )
        assert total == sum(range(1 << 22))
        eventually(lambda: sender("shared_bytes(0)") == 0)


@pytest.mark.gpu
def test_ended_senders_hold_up_no_receiver_and_later_ones_leave_nothing_pinned():
    stall = """
        import threading
        s, gate, timed_out = millpond.new_stream(), threading.Event(), []
        source = written_late(np.full(1000, 7), s)
        s.synchronize()
        s.enqueue(lambda: gate.wait(60) or timed_out.append(1))
    """
    share = "    millpond.share(millpond.Array(source._copy(s._device, s.handle), s))"
    go_on = "gate.set()\ns.synchronize()\ntimed_out"
    open_and_wait = """
        a, done = h.open(waiting), []
        waiting.enqueue(lambda: done.append(1))
        time.sleep(0.05)
        done
    """
    mapped_files = """
        maps = Path("/proc/self/maps").read_text().splitlines()
        len({line.split()[4] for line in maps if "memfd:millpond" in line})
    """

    def outlive_senders(count, before_their_end="None"):
        with contextlib.ExitStack() as stack:
            senders = [stack.enter_context(Peer()) for _ in range(count)]
            for sender in senders:
                sender.start(stall + share)
            for sender in senders:
                assert receiver(open_and_wait, h=sender.pipe.recv()[1]) == []
                assert sender(go_on) == []
                assert receiver("total = read(a).sum()\ndel a\ntotal") == 7000
                eventually(lambda sender=sender: sender("shared_bytes(0)") == 0, seconds=30)
            receiver(before_their_end)
        time.sleep(2)

    with Peer() as receiver:
        receiver("millpond.install()\nwaiting = millpond.new_stream()\nNone")
        receiver("read(written_late([1], waiting, 0.001))")  # Loads the kernels.
        before = receiver(mapped_files)
        outlive_senders(8)
        outlive_senders(8, before_their_end=stall)
        receiver("millpond.sleep(0.001, waiting)\nwaiting.synchronize()")
        assert receiver(go_on) == []
        assert receiver(mapped_files) == before + 16

        outlive_senders(2)
        with Peer() as dying:
            assert receiver(open_and_wait, h=dying(stall + share)) == []
        with pytest.raises(millpond.PeerGoneError, match="before it had finished"):
            receiver("waiting.synchronize()\nread(a)")
        receiver("del a\nNone")
        eventually(lambda: receiver(mapped_files) == before + 17, seconds=30)  # With the relay's.


@pytest.mark.gpu
def test_a_gpu_that_the_receiver_cannot_see_is_named():
    with Peer(CUDA_VISIBLE_DEVICES="") as blind:
        uuid = torch.cuda.get_device_properties(0).uuid
        with pytest.raises(millpond.DeviceError, match=f"GPU-{uuid}.*cannot see"):
            blind("h.open()", h=millpond.share(millpond.empty(8)))
        eventually(lambda: shared_bytes(0) == 0)


@pytest.mark.gpu
def test_the_loader_example_feeds_its_trainer():
    assert "learned the loader's weights" in python(PROJECT / "examples/loader.py").stdout
