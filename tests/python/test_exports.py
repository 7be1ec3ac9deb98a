"""Sharing by PyTorch's rules, as far as the host device can show it."""

import ctypes
import os
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import millpond
from millpond import _native
from millpond.libraries.torch import allocator
from millpond.libraries.torch.sharing import _AttributeExports, _ShimExports
from support import MIB
from support.gates import held
from support.peers import Peer, ctrl_c_after, eventually, read, shared_bytes

pytestmark = pytest.mark.usefixtures("fresh_pool")

RECEIVER = """
    from millpond import _native
    def load(fields, current=0):
        handle, size, offset, counter, *_ = fields
        return millpond.Array(_native.open_send(handle, size, offset, counter, current))
    None
"""
# As the shim's deleter calls it.
RELEASE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
DROP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, RELEASE, ctypes.c_void_p)(
    ("millpond_export_drop", ctypes.CDLL(f"{millpond.cmake_prefix()}/lib/libmillpond.so"))
)


class Exported:
    every = []  # noqa: RUF012 - a callback must outlive its test

    def __init__(self, size, value):
        self.array, self.size = millpond.empty(size, "uint8", device="cpu"), size
        np.asarray(self.array)[:] = value
        self.export = _native.create_export(_native.HOST, self.array.ptr, size, 11)
        self.release = RELEASE(lambda _: setattr(self, "array", None))
        self.every.append(self)

    def send(self, stream=_native.LEGACY, owner=None):
        return _native.send_export(self.export, self.size, stream, owner)

    def drop(self):
        if export := vars(self).pop("export", None):
            DROP(export, self.release, None)

    def is_freed(self):
        return self.array is None


def load(fields):
    handle, size, offset, counter, *_ = fields
    return millpond.Array(_native.open_send(handle, size, offset, counter, 0))


@pytest.fixture
def peer():
    with Peer() as made:
        made(RECEIVER)
        yield made
    for exported in Exported.every:
        exported.drop()
    eventually(lambda: shared_bytes("cpu") == 0 and all(e.is_freed() for e in Exported.every))


def test_a_send_opens_any_number_of_times_while_the_export_is_kept(peer):
    exported = Exported(3 * MIB, 9)
    fields = exported.send()
    with Peer() as other:
        other(RECEIVER)
        for receiver in (peer, other, peer, other):
            assert receiver("read(load(f)).max()", f=fields) == 9
            eventually(lambda: shared_bytes("cpu") == 0)
    assert load(fields).ptr == exported.array.ptr
    exported.drop()
    eventually(exported.is_freed)
    for open_again in (lambda: load(fields), lambda: peer("load(f)")):
        with pytest.raises(ValueError, match="stale"):
            open_again()


def test_a_send_and_then_each_receiver_holds_the_memory(peer):
    exported = Exported(MIB, 4)
    fields = exported.send()
    exported.drop()
    with Peer() as other:
        other(RECEIVER)
        for receiver in (peer, other):
            assert receiver("a = load(f)\nread(a).max()", f=fields) == 4
        peer("del a\nNone")
        eventually(lambda: shared_bytes("cpu") == MIB)
        assert not exported.is_freed()
        other("del a\nNone")
        eventually(exported.is_freed)


def test_what_was_given_back_is_freed_by_the_drop_itself(peer):
    for value in range(200):
        exported = Exported(MIB, value)
        assert peer("read(load(f)).max()", f=exported.send()) == value
        exported.drop()
        assert exported.is_freed()


def test_an_idle_receivers_drop_gives_back_what_the_sender_has_dropped(peer):
    for value in range(200):
        exported = Exported(MIB, value)
        fields = exported.send()
        exported.drop()
        peer("load(f).ptr", f=fields)
        _native.collect_exports()
        assert exported.is_freed()


NO_DESCRIPTORS = """
    import resource, pytest
    millpond.empty(1, device="cpu")
    files = [open(os.devnull) for _ in range(64)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files[-1].fileno() + 2,) * 2)
    with pytest.raises(millpond.DeviceError, match="too many open files"): load(f)
    None
"""
GIVING_UP = {
    "killed": lambda fields, peer: (peer("a = load(f)\nNone", f=fields), peer.kill()),
    "exit": lambda fields, peer: (peer("a = load(f)\nNone", f=fields), peer.exit()),
    "skipped there": lambda fields, peer: peer("_native.skip_send(f[3], 0)", f=fields),
    "skipped here": lambda fields, peer: _native.skip_send(fields[3], 0),
    "opened here": lambda fields, peer: load(fields),
    "failed there": lambda fields, peer: peer(NO_DESCRIPTORS, f=fields),
    "by PyTorch": lambda fields, peer: torch._C.StorageBase._release_ipc_counter_cuda(*fields[3:5]),
    "by PyTorch twice": lambda fields, peer: [
        torch._C.StorageBase._release_ipc_counter_cuda(*fields[3:5]) for _ in range(2)
    ],
}


@pytest.mark.parametrize("name", GIVING_UP)
def test_the_sender_gets_its_bytes_back(peer, name):
    if "PyTorch" in name and torch.version.cuda is None:
        pytest.skip("needs a CUDA build of PyTorch")
    exported, neighbour, owner = Exported(MIB, 1), Exported(MIB, 2), np.zeros(1)
    fields, other_fields, kept = exported.send(owner=owner), neighbour.send(), weakref.ref(owner)
    exported.drop(), neighbour.drop()
    del owner
    _native.collect_exports()
    assert shared_bytes("cpu") == 2 * MIB
    assert kept() is not None
    GIVING_UP[name](fields, peer)
    eventually(lambda: exported.is_freed() and kept() is None)
    assert read(load(other_fields)).max() == 2


def test_cancelling_ends_the_sends_that_are_not_open(peer):
    opened, unopened = Exported(MIB, 1), Exported(MIB, 2)
    peer("a = load(f)\nNone", f=opened.send())
    unopened.send()
    opened.drop(), unopened.drop()
    millpond.cancel_shares()
    eventually(unopened.is_freed)
    assert not opened.is_freed()


def test_the_file_of_counts_goes_when_it_is_unused(peer):
    fields = Exported(8, 1).send()
    path = "/dev/shm" + fields[3].decode("ascii").split("\0")[0]
    assert os.path.exists(path)
    load(fields)
    eventually(lambda: not os.path.exists(path))


def test_blocks_on_one_page_have_one_handle_and_parts_of_a_block_do_not(peer):
    first, second = Exported(1000, 1), Exported(1000, 2)
    part = _native.create_export(_native.HOST, first.array.ptr, 10, 11)
    fields = first.send(), second.send(), _native.send_export(part, 10, _native.LEGACY, None)
    _native.drop_export(part)
    assert fields[0][0] == fields[1][0] != fields[2][0]
    assert peer("[read(load(f)).sum() for f in every]", every=fields) == [1000, 2000, 10]


@pytest.mark.parametrize("step", ["a = load(f, address)", "_native.skip_send(f[3], address)"])
def test_the_current_stream_waits_for_the_writes(peer, step):
    exported, stream = Exported(8, 1), millpond.new_stream("cpu")
    peer(CURRENT, f=exported.send())
    with held(stream):
        peer(f"{step}\nNone", f=exported.send(stream.handle))
        peer("done = []\ns.enqueue(lambda: done.append(1))\ntime.sleep(0.1)")
        assert peer("done") == []
    assert peer("s.synchronize()\ndone") == [1]


CURRENT = """
    s = millpond.new_stream("cpu")
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def current(device, stream):
        stream[0] = s.handle
        return 0
    address = ctypes.cast(current, ctypes.c_void_p).value
    first = load(f, address)
    None
"""


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_drop_waits_for_the_current_stream_only_if_the_sender_could_write(peer, is_kept):
    exported = Exported(8, 1)
    peer(CURRENT, f=exported.send())
    if not is_kept:
        exported.drop()
    source = """
        gate, done = threading.Event(), []
        s.enqueue(lambda: done.append(gate.wait(seconds)))
        del first
        done
    """
    assert peer(source, seconds=0.3 if is_kept else 60) == [False] * is_kept
    time.sleep(0.05)
    assert not exported.is_freed()
    peer("gate.set()")


def test_a_stopped_sender_is_waited_for_until_ctrl_c(peer):
    source = """
        array = millpond.empty(8, "uint8", device="cpu")
        np.asarray(array)[:] = 7
        export = _native.create_export(_native.HOST, array.ptr, 8, 11)
        fields = [_native.send_export(export, 8, _native.LEGACY, None) for _ in range(2)]
        _native.drop_export(export)
        fields
    """
    first, second = peer(source)
    peer.stop()
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        load(first)
    threading.Timer(0.3, peer.resume).start()
    opened = load(first)
    peer.stop()
    assert read(load(second)).max() == 7  # Its page is mapped, so the sender is not asked.
    peer.kill()
    assert read(opened).max() == 7
    with pytest.raises(millpond.PeerGoneError, match="has exited"):
        load(first)
    _native.skip_send(first[3], 0)


def test_more_sends_may_be_outstanding_than_there_are_claims(peer):
    exported = Exported(8, 3)
    every = [exported.send() for _ in range(2**15 + 100)]
    exported.drop()
    assert peer("sum(read(load(f))[0] == 3 for f in every)", every=every[::-1]) == len(every)
    eventually(exported.is_freed)


def test_damaged_fields_open_nothing(peer):
    fields = handle, size, offset, counter, *_ = Exported(1000, 1).send()
    far = Exported(3 * MIB, 2).send()
    for damaged in [
        *((handle[:length], size, offset, counter) for length in range(len(handle))),
        *((handle, size, offset, counter[:length]) for length in range(len(counter))),
        (handle, size, offset, counter[:-1] + b"x"),
        (handle, 2**40, offset, counter),
        (handle, size, 2**64 - 1, counter),
        (*far[:3], counter),
    ]:
        with pytest.raises(ValueError, match=r"truncated or altered|belong together|not the pages"):
            peer("load(f)", f=damaged)
    assert peer("[read(load(f)).max() for f in every]", every=[fields, far]) == [1, 2]


@pytest.mark.parametrize("has_shim", [True, False])
def test_a_storage_has_one_export_which_ends_with_it(peer, has_shim):
    if has_shim and allocator.shim is None:
        pytest.skip("needs a CUDA build of PyTorch")
    exports = _ShimExports(allocator.shim) if has_shim else _AttributeExports()
    before = millpond.stats("cpu").live_bytes
    tensor = millpond.convert(millpond.empty(MIB, "uint8", device="cpu"), "torch").fill_(5)
    first, second = (
        exports.send(tensor.untyped_storage(), _native.HOST, MIB, _native.LEGACY) for _ in range(2)
    )
    for _ in range(2):
        assert peer("read(load(f)).max()", f=first) == 5
    del tensor
    assert peer("read(load(f)).max()", f=first) == 5  # The second send holds it.
    assert millpond.stats("cpu").live_bytes == before + MIB
    _native.skip_send(second[3], 0)
    eventually(lambda: millpond.stats("cpu").live_bytes == before)
    with pytest.raises(ValueError, match="stale"):
        peer("load(f)")


def test_memory_that_is_not_the_pools_has_no_export():
    values = np.zeros(8, "uint8")
    millpond.empty(8, device="cpu")
    assert _native.create_export(_native.HOST, values.ctypes.data, 8, 11) == 0
