"""`millpond run --check`, on the host device."""

import pytest

from support import command

DROPPED_WHILE_READ = """
import ctypes, threading, millpond, numpy
side, gate = millpond.new_stream("cpu"), threading.Event()
x = millpond.empty(1000, "float32", "cpu")
raw = numpy.ctypeslib.as_array((ctypes.c_float * 1000).from_address(x.ptr))
raw[:] = 1
millpond._native.enqueue(-1, side.handle, lambda: (gate.wait(), print(raw.sum())))
{remedy}
del x
y = millpond.empty(1, "float32", "cpu")
gate.set()
millpond.wait_stream(millpond.CPUStream, side)
"""
OVERRUN = """
import ctypes, millpond
def make():
    return millpond.empty(1000, "uint8", "cpu")
x = make()
ctypes.memset(x.ptr + {offset}, 0, 1)
{ending}
print("finished")
"""


@pytest.mark.parametrize(
    ("remedy", "result"),
    [
        ("", "nan"),
        ("millpond.record_stream(x, side)", "1000.0"),
        ("gate.set(); millpond.wait_stream(millpond.CPUStream, side)", "1000.0"),
    ],
)
def test_an_array_dropped_while_a_side_stream_reads_it_becomes_nan(remedy, result):
    job = DROPPED_WHILE_READ.format(remedy=remedy)
    assert command("run", "--check", "-c", job).stdout == f"{result}\n"


@pytest.mark.parametrize("ending", ["", "del x", "del x; [make() and 0 for _ in range(500)]"])
@pytest.mark.parametrize("offset", [1000, 1500, -1])
def test_an_overrun_fails_the_run_and_names_the_site(offset, ending):
    job = OVERRUN.format(offset=offset, ending=ending)
    result = command("run", "--check", "-c", job, status=70)
    assert result.stdout == "finished\n"
    assert result.stderr.count(f"byte {offset} of a 1000-byte block of millpond") == 1
    assert "\n  make (<string>:4)\n  <module> (<string>:5)" in result.stderr


@pytest.mark.parametrize("offset", [0, 999])
def test_the_first_and_last_bytes_are_the_blocks_own(offset):
    assert command("run", "--check", "-c", OVERRUN.format(offset=offset, ending="")).stderr == ""
