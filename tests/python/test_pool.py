import gc
import threading

import numpy as np
import pytest

import millpond
from millpond.base import devices
from support import GIB, MIB, program

pytestmark = pytest.mark.usefixtures("fresh_pool")


def block(size, device, **options):
    return millpond.empty(size, "uint8", device=device, **options)


def test_statistics_follow_allocations(device):
    before = millpond.stats(device)
    array = block(64 * MIB + 1, device)
    during = millpond.stats(device)
    assert during.live_bytes - before.live_bytes == 64 * MIB + 1
    assert during.by_library["millpond"] - before.by_library["millpond"] == 64 * MIB + 1
    assert during.live_bytes <= during.held_bytes <= before.held_bytes + 80 * MIB
    del array
    assert millpond.stats(device).peak_live_bytes == during.live_bytes
    millpond.trim()
    millpond.reset_peaks()
    after = millpond.stats(device)
    assert after.peak_live_bytes == before.live_bytes
    assert after.peak_held_bytes == after.held_bytes <= before.held_bytes


def test_scattered_holes_are_stitched_into_one_array():
    pieces = [block(16 * MIB, "cpu") for _ in range(16)]
    for value, piece in enumerate(pieces):
        np.asarray(piece)[:] = value
    del piece, pieces[::2]
    held = millpond.stats("cpu").held_bytes
    whole = np.asarray(block(128 * MIB, "cpu"))
    whole[:] = 99
    assert millpond.stats("cpu").held_bytes == held
    assert [set(np.asarray(piece)[::4096]) for piece in pieces] == [{n} for n in range(1, 16, 2)]


def test_the_host_gets_no_memory_that_a_stream_still_writes():
    source = """
        import millpond
        from millpond._native import HOST, LEGACY, allocate, free
        busy, other = millpond.new_stream("cpu"), millpond.new_stream("cpu")
        written = allocate(HOST, 96 << 20, busy.handle, "test")
        neighbour = allocate(HOST, 32 << 20, LEGACY, "test")
        millpond.sleep(0.5, busy)
        free(written)
        assert allocate(HOST, 64 << 20, other.handle, "test") == written
        free(neighbour)  # Its hole borders on what is left of `written`.
        assert not written <= allocate(HOST, 64 << 20, LEGACY, "test") < written + (96 << 20)
    """
    program(source, MILLPOND="waits=on")


def test_a_request_past_the_limit_fails_and_the_next_works(device):
    limit = millpond.stats(device).held_bytes + 64 * MIB
    millpond.set_limit(limit, device)
    with pytest.raises(millpond.OutOfMemoryError, match="under a limit of") as caught:
        block(limit + 1, device)
    assert isinstance(caught.value, MemoryError)
    assert block(48 * MIB, device).shape == (48 * MIB,)
    assert millpond.stats(device).limit == limit


def test_garbage_is_collected_before_a_request_fails():
    millpond.set_limit(millpond.stats("cpu").held_bytes + 64 * MIB)
    cycle = [block(48 * MIB, "cpu")]
    cycle.append(cycle)
    del cycle
    assert block(48 * MIB, "cpu").ptr


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"shape": (2, -1)}, ValueError, "negative"),
        ({"shape": 2**64}, ValueError, "overflow"),
        ({"shape": (2**40, 2**40)}, ValueError, "overflows"),
        ({"shape": (1,) * 65}, ValueError, "65 dimensions"),
        ({"shape": 2**50}, MemoryError, "Tried to allocate"),
        ({"shape": (1.5,)}, TypeError, "float"),
        ({"dtype": "float31"}, TypeError, "float31"),
        ({"dtype": np.dtype(">f4")}, TypeError, "not a data type"),
        ({"device": "gpu"}, ValueError, "not a device"),
        ({"device": -1}, ValueError, "not a device"),
        ({"device": "cuda:40"}, RuntimeError, "(?i)no cuda"),
        ({"stream": "fast"}, TypeError, "not a stream"),
    ],
)
def test_bad_requests_name_their_cause(arguments, error, text):
    before = millpond.stats("cpu").live_bytes
    with pytest.raises(error, match=text):
        millpond.empty(**{"shape": 4, "device": "cpu", **arguments})
    assert millpond.stats("cpu").live_bytes == before


@pytest.mark.parametrize("limit", [-1, 2**64, "lots", "1XB", "-1GiB"])
def test_bad_limits_are_refused(limit):
    with pytest.raises(ValueError, match=r"limit|size"):
        millpond.set_limit(limit)
    assert millpond.stats("cpu").limit is None


def test_limits_may_have_units():
    millpond.set_limit("1.5GiB", "cpu")
    assert millpond.stats("cpu").limit == 1.5 * GIB


def test_the_default_device_is_the_gpu_where_there_is_one():
    assert millpond.empty(1).device == ("cuda:0" if devices.has_gpu() else "cpu")


def test_threads_with_callbacks_and_garbage_collection_leave_nothing(device):
    before = millpond.stats(device).live_bytes
    called = []

    def work():
        stream = millpond.new_stream(device)
        for step in range(10_000):
            cycle = [block(256 + step, device, stream=stream)]
            cycle.append(cycle)
            if step % 500 == 0:
                stream.enqueue(lambda: called.append(1))
        stream.synchronize()

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gc.collect()
    assert (len(called), millpond.stats(device).live_bytes) == (160, before)


def test_running_out_of_memory_does_not_deadlock_with_a_python_host_function(device):
    millpond.set_limit(millpond.stats(device).held_bytes + 64 * MIB, device)
    stream, called = millpond.new_stream(device), threading.Event()
    first = block(48 * MIB, device, stream=stream)
    millpond.sleep(0.1, stream)
    stream.enqueue(called.set)
    del first
    with pytest.raises(MemoryError):
        [block(48 * MIB, device) for _ in range(64)]
    stream.synchronize()
    assert called.is_set()
