"""Recordings, lifetimes, RMM's logs and PyTorch's snapshots."""

import os
import pickle
import random

import pytest

from support import MIB, PROJECT

RECORDING = (PROJECT / "tests/python/data/recording-1.csv").read_text()
LIFETIMES = "id,lower,upper,size\nlate,5,9,300\nearly,0,5,1000\nlong,0,9,20\n"
RMM = """Thread,Time,Action,Pointer,Size,Stream
7,23:59:59.900000,allocate,0x7f00,1000,0x0
7,23:59:59.950000,allocate,(nil),0,0x0
8,23:59:59.960000,allocate,(nil),0,0x0
7,00:00:00.100000,allocate failure,(nil),99999999999999,0x0
8,00:00:00.200000,allocate,0x7f80,200,0x55aa
7,00:00:00.300000,free,0x7f00,1000,0x0
7,00:00:00.400000,allocate,0x7f00,500,0x0
"""


def entry(action, address, size):
    frames = [{"name": "step", "filename": "train.py", "line": 7}]
    return {"action": action, "addr": address, "size": size, "stream": 0, "frames": frames}


def block(state, requested):
    return {"state": state, "size": 4096, "requested_size": requested}


SEGMENT = {
    "device": 0,
    "address": 4096,
    "stream": 0,
    "blocks": [block("active_allocated", 1), block("inactive", 7), block("active_allocated", 300)],
}
HISTORY = [
    entry("free_completed", 99, 50000),
    entry("alloc", 8192, 4000),
    entry("free_requested", 77, 20),
    entry("free_requested", 8192, 4000),
    entry("alloc", 12288, 300),
    entry("free_completed", 8192, 4000),
    {"action": "oom", "size": 10**12, "stream": 0, "device_free": 5},
]
SNAPSHOT = {"segments": [SEGMENT], "device_traces": [HISTORY, []]}


def test_a_version_1_recording_replays_its_graphs_and_trims(replay):
    expected = {"peak_live_bytes": 144 * MIB, "peak_held_bytes": 160 * MIB}
    assert replay(RECORDING).items() >= expected.items()
    assert replay(RECORDING.replace("close,,,,,0,9000,,1,\n", ""))["peak_held_bytes"] == 208 * MIB
    assert "line 14: out of memory" in replay(RECORDING, "--limit", "150MiB")


def test_a_recording_replays_one_device(replay):
    assert replay(RECORDING, "--device", "cuda:1")["peak_live_bytes"] == 4096
    assert replay(RECORDING, "--device", "cpu")["peak_live_bytes"] == 1000
    assert "has nothing on cuda:2" in replay(RECORDING, "--device", "2")


def test_a_recording_of_a_later_version_is_refused(replay):
    assert "line 1: a version 3 recording" in replay(RECORDING.replace("ing 1", "ing 3"))


def test_a_lifetime_ends_before_its_upper_bound(replay):
    assert replay(LIFETIMES)["peak_live_bytes"] == 1020
    assert replay(LIFETIMES.replace("late,5", "late,4"))["peak_live_bytes"] == 1320
    assert "line 2: upper (3) is before lower (5)" in replay(LIFETIMES.replace("5,9", "5,3"))


def test_a_sum_under_the_lifetimes_is_no_block(replay):
    assert replay(LIFETIMES + "Total,5,23,1320\n") == replay(LIFETIMES)
    assert replay(LIFETIMES + "Grand total,,,1320\n") == replay(LIFETIMES)
    assert replay(LIFETIMES + "total,0,9,64\n")["peak_live_bytes"] == 1084
    assert replay(LIFETIMES + "other,0,9,1320\n")["peak_live_bytes"] == 2340
    assert replay(LIFETIMES + "total_loss,0,9,1320\n")["peak_live_bytes"] == 2340


def test_an_rmm_log_leaves_out_empty_and_failed_requests(replay):
    assert replay(RMM)["peak_live_bytes"] == 1200
    assert "line 9: block 0xdead is freed" in replay(RMM + "7,00:00:01.0,free,0xdead,8,0x0\n")


@pytest.mark.parametrize("clean", [RECORDING, LIFETIMES, RMM], ids=["ours", "lifetimes", "rmm"])
def test_every_kind_may_be_saved_in_the_usual_ways(replay, clean):
    saved = "\ufeff" + clean.upper().replace(",", "; ").replace("\n", "\r\n\r\n")
    assert isinstance(replay(clean), dict)
    assert replay(saved) == replay(clean)


def test_a_snapshot_counts_the_blocks_from_before_its_history(replay):
    assert replay(pickle.dumps(SNAPSHOT))["peak_live_bytes"] == 1 + 20 + 4000
    assert replay(pickle.dumps([SEGMENT]))["peak_live_bytes"] == 301


def test_a_snapshot_runs_no_code(replay, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "asks to run 'posix.mkdir'" in replay(pickle.dumps({"segments": [MakesAFolder()]}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (pickle.dumps(SNAPSHOT)[:-30], "not a whole snapshot"),
        (pickle.dumps({"weights": 1}), "the field 'segments' is missing"),
        (pickle.dumps(3), "not laid out as a snapshot"),
        (pickle.dumps({"segments": [], "device_traces": [[entry("alloc", 1, -1)]]}), "not -1"),
    ],
)
def test_a_bad_snapshot_is_named(replay, content, text):
    error = replay(content, name="memory.pickle")
    assert "memory.pickle, event 1: " in error
    assert text in error


@pytest.mark.parametrize("clean", [RECORDING, LIFETIMES, RMM], ids=["ours", "lifetimes", "rmm"])
def test_a_damaged_trace_gives_a_result_or_one_line_that_names_it(replay, clean):
    chooser = random.Random(0)
    scraps = ["", ",", '"', "\n", "\r", "\0", "-", "9" * 30, "²", "é", ";", "free", "\ud800"]
    for _ in range(300):
        at = chooser.randrange(len(clean))
        text = clean[:at] + chooser.choice(scraps) + clean[at + chooser.randrange(9) :]
        result = replay(text.encode(errors="surrogatepass"))
        assert isinstance(result, dict) or "trace.csv, line " in result
