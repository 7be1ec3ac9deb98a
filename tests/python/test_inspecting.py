"""Reports and recordings."""

import csv
import json
import signal

import pytest

import millpond
from support import MIB, command, program

pytestmark = pytest.mark.usefixtures("fresh_pool")

JOB = "import millpond; a = millpond.empty(3 << 20, 'uint8', 'cpu'); del a"
QUOTED = 'a "quoted", name'


def rows_of(path):
    version, text = path.read_text().split("\n", 1)
    assert version == "# millpond recording 2"
    return list(csv.DictReader(text.splitlines(keepends=True)))


def replayed(path, *options):
    return json.loads(command("replay", path, "--json", *options).stdout)


def test_the_report_and_the_error_say_the_same(device, capsys):
    millpond.set_limit(millpond.stats(device).held_bytes + 256 * MIB, device)
    array = millpond.empty(100 * MIB, "uint8", device)
    handle = millpond.share(array)
    report = millpond.report(device)
    assert capsys.readouterr().out == f"{report}\n"
    assert "The largest live blocks:\n   100.00 MiB  millpond" in report
    assert "100.00 MiB  of the live, kept for other processes" in report
    with pytest.raises(millpond.OutOfMemoryError, match="raise the limit") as caught:
        millpond.empty(200 * MIB, "uint8", device)
    assert str(caught.value).startswith("Tried to allocate 200.00 MiB.\nmillpond on " + device)
    assert report[report.index("The pool holds") :].split("\n")[0] in str(caught.value)
    handle.cancel()


def test_with_stacks_the_report_sums_the_blocks_of_each_line(tmp_path):
    with millpond.record(tmp_path / "job.csv", stacks=True):
        large = millpond.empty(9 * MIB, "uint8", "cpu")
        leak = [millpond.empty(3 * MIB, "uint8", "cpu") for _ in range(8)]
        first, second = millpond.report("cpu").partition("most live bytes:\n")[2].splitlines()[:2]
    assert first.split()[:2] == ["24.00", "MiB"] and first.endswith("), in 8 block(s)")
    assert second.split()[:2] == ["9.00", "MiB"] and "(test_inspecting.py:" in second
    del large, leak


def test_with_stacks_the_report_still_counts_blocks_that_have_none(tmp_path):
    older = millpond.empty(200 * MIB, "uint8", "cpu")
    with millpond.record(tmp_path / "job.csv", stacks=True):
        newer = millpond.empty(9 * MIB, "uint8", "cpu")
        first, second = millpond.report("cpu").partition("most live bytes:\n")[2].splitlines()[:2]
    assert "no recorded stack" in first and float(first.split()[0]) >= 200
    assert second.split()[:2] == ["9.00", "MiB"]
    del older, newer


def test_replay_does_not_say_that_a_job_which_failed_fits(tmp_path):
    job = (
        "import millpond; millpond.empty(1, 'uint8', 'cpu'); millpond.empty(2**26, 'uint8', 'cpu')"
    )
    command("run", "--record", tmp_path / "job.csv", "--limit", "32MiB", "-c", job, status=1)
    output = command("replay", tmp_path / "job.csv", "--limit", "32MiB").stdout
    assert "was refused 64.00 MiB" in output and "It fits" not in output


def test_a_notebook_shows_the_report_once_and_as_text():
    source = """
        import json
        from IPython.core.interactiveshell import InteractiveShell
        shell, shown = InteractiveShell.instance(), []
        shell.display_pub.publish = lambda data: shown.append(data["text/html"])
        shell.run_cell("import millpond; millpond._native.allocate(-1, 1, 1, '<b>')", True)
        shell.run_cell("r = millpond.report(); r", True)
        shell.run_cell("r", True)
        print("\\n" + json.dumps(shown))
    """
    first, second = json.loads(program(source).stdout.splitlines()[-1])
    assert first == second
    assert "&lt;b&gt;, in 1 block(s)" in first


def test_run_reports_the_peaks_at_exit():
    errors = command("run", "--report", "-c", JOB).stderr
    assert "Peaks: 16.00 MiB held, 3.00 MiB live" in errors
    assert "did not use the pool" in command("run", "--report", "-c", "pass").stderr


def test_a_recording_has_streams_times_stacks_and_what_was_live_before(device, tmp_path):
    before = millpond.empty(1000, "uint8", device)
    stream = millpond.new_stream(device)
    with millpond.record(tmp_path / "r.csv", stacks=True):
        address = millpond.empty(2000, "uint8", device, stream).ptr
    millpond.empty(3000, "uint8", device)
    *earlier, stack, allocation, free = rows_of(tmp_path / "r.csv")
    assert (str(before.ptr), "1000") in [(row["id"], row["bytes"]) for row in earlier]
    assert (allocation["id"], allocation["bytes"]) == (str(address), "2000")
    assert (allocation["stream"], allocation["stack"]) == (str(stream.handle), stack["id"])
    assert f"what_was_live_before ({__file__}:" in stack["stack"]
    assert (free["op"], free["id"]) == ("free", str(address))
    assert int(free["time"]) > int(allocation["time"]) > 0


@pytest.mark.parametrize("registered_first", ["torch", QUOTED])
@pytest.mark.parametrize(("size_bits", "error"), [(25, 0), (26, 0.1)])
def test_a_replay_predicts_what_two_libraries_held(tmp_path, registered_first, size_bits, error):
    """A replay is exact unless the job runs out of time for stitching, as with the larger blocks.

    The job's own peak then depends on the machine's load: eight runs held 2,438 to 2,758 MiB, up
    to 9% from their replay, whose clock is simulated. So no tighter bound can hold.
    """
    path = tmp_path / "r.csv"
    source = f"""
        import millpond, random
        from millpond import _native
        _native.free(_native.allocate(-1, 1, 1, {registered_first!r}))
        millpond.trim()
        chooser, blocks = random.Random(1), []
        with millpond.record({str(path)!r}):
            for step in range(20000):
                library = "torch" if step % 3 else {QUOTED!r}
                size = int(2 ** chooser.uniform(8, {size_bits}))
                blocks.append(_native.allocate(-1, size, 1, library))
                if len(blocks) > 300:
                    _native.free(blocks.pop(chooser.randrange(300)))
        print(millpond.stats("cpu").peak_live_bytes, millpond.stats("cpu").peak_held_bytes)
    """
    live, held = map(int, program(source).stdout.split())
    assert {row["library"] for row in rows_of(path) if row["op"] == "alloc"} == {"torch", QUOTED}
    result = replayed(path, "--device", "cpu")
    assert result["peak_live_bytes"] == live
    assert abs(result["peak_held_bytes"] - held) <= error * held


def test_a_killed_process_leaves_all_that_it_did(tmp_path):
    job = f"{JOB}; import os; os.kill(os.getpid(), 9)"
    command("run", "--record", tmp_path / "r.csv", "-c", job, status=-signal.SIGKILL)
    assert replayed(tmp_path / "r.csv")["peak_live_bytes"] == 3 * MIB


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("time.sleep(1); os.kill(os.getpid(), 9)", -signal.SIGKILL)]
)
def test_bursts_on_several_threads_are_recorded_whole_and_in_order(tmp_path, ending, status):
    job = f"""
import millpond, os, threading, time
def bursts():
    for _ in range(3):
        time.sleep(0.02)
        for size in range(1, 5001):
            millpond.empty(size, "uint8", "cpu")
threads = [threading.Thread(target=bursts) for _ in range(2)]
for thread in threads: thread.start()
for thread in threads: thread.join()
{ending}
"""
    command("run", "--record", tmp_path / "r.csv", "-c", job, status=status)
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().rstrip("\0").splitlines()[1:]))
    times = [int(row["time"]) for row in rows]
    assert (len(rows), times) == (60_000, sorted(times))
    assert replayed(tmp_path / "r.csv")["peak_live_bytes"] >= 5000


def test_children_that_use_the_pool_get_files_of_their_own(tmp_path):
    job = f"""{JOB}
import os, subprocess, sys
os.chdir("/")
for size in (0, 5):
    if os.fork() == 0:
        millpond.empty(size, "uint8", "cpu")
        os._exit(0)
    os.wait()
for source in ("pass", "import millpond; millpond.empty(7, 'uint8', 'cpu')"):
    subprocess.run([sys.executable, "-c", source])
"""
    assert command("run", "--record=r.csv", "--stacks", "-c", job, cwd=tmp_path).stderr == ""
    peaks = {path.name: replayed(path)["peak_live_bytes"] for path in tmp_path.iterdir()}
    assert peaks.pop("r.csv") == 3 * MIB
    assert sorted(peaks.values()) == [5, 7]


def test_a_full_disk_ends_the_recording_and_not_the_job(tmp_path):
    job = """
import millpond, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
for _ in range(50000):
    millpond.empty(9, "uint8", "cpu")
"""
    errors = command("run", "--record", tmp_path / "r.csv", "-c", job).stderr
    assert errors.count("ends early") == 1
    assert replayed(tmp_path / "r.csv")["peak_live_bytes"] == 9


def test_a_recording_that_cannot_start_loses_nothing(tmp_path):
    for path, text in [(tmp_path, "not a regular file"), (tmp_path / "no/r.csv", "No such file")]:
        with pytest.raises(ValueError, match=text), millpond.record(path):
            pass
    kept = tmp_path / "train.py"
    kept.write_text("pass")
    with millpond.record(tmp_path / "r.csv"):
        with pytest.raises(ValueError, match="running already"), millpond.record(kept):
            pass
        millpond.empty(12345, "uint8", "cpu")
    assert rows_of(tmp_path / "r.csv")[-2]["bytes"] == "12345"
    assert "would overwrite" in command("run", "--record", kept, "a", status=1).stderr
    assert kept.read_text() == "pass"
