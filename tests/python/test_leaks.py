"""`run --leaks`: which lines it names, and which it passes over."""

import re
import textwrap

import pytest

from millpond.cli import main
from support import MIB, command, program
from support.leaks import bytes_per_second, findings

NONE = "no line's live bytes keep growing on cpu"
PRELUDE = """\
import collections, random, time, millpond
from functools import partial
empty = partial(millpond.empty, dtype="uint8", device="cpu")
def forward(layers=12):
    return [empty(random.randrange(1, 5000)) for _ in range(layers)]
def main():
    random.seed(1)
    weights, kept = [empty(10_000) for _ in range(200)], []
"""
FIRST_LINE = PRELUDE.count("\n") + 1


@pytest.fixture
def run(tmp_path):
    """Runs a body of `main`, whose variables are gone before the exit. Gives standard error."""

    def run_body(body, *options, status=0, name="job.py"):
        source = PRELUDE + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\nmain()\n"
        (tmp_path / name).write_text(source)
        return command("run", "--leaks", *options, tmp_path / name, status=status).stderr

    return run_body


def lines(text):
    """Counted from the first of the body, which is 0."""
    return [int(re.search(r":(\d+)\)", found)[1]) - FIRST_LINE for found in findings(text)]


def test_a_leak_is_named_with_its_rate(run):
    errors = run("""
        start = time.monotonic()
        for step in range(100):
            forward(), time.sleep(max(start + step / 200 - time.monotonic(), 0))
            kept.append(empty(1024))
    """)
    (found,) = findings(errors)
    assert found.startswith(f"main (job.py:{FIRST_LINE + 3}), in empty (")
    assert found.endswith(": 100.00 KiB of millpond")
    assert bytes_per_second(errors) == pytest.approx(200 * 1024, rel=0.5)


LEAKS = {
    "four bytes": "kept.append(empty(4))",
    "any size": "kept.append(empty(random.randrange(1, 9999)))",
    "one array that grows": "kept = empty(8 * step + 8)",
    "one of the line's many": "kept.append([empty(500) for _ in range(100)][37])",
    "now and then": "step % 20 or kept.append(empty(100))",
    "from halfway": "step < 150 or kept.append(empty(100))",
    "until just before the end": "step > 285 or kept.append(empty(100))",
}
SOUND = {
    "nothing": "pass",
    "a warm-up": "step > 30 or kept.append(empty(100))",
    "a cache that fills": "step > 200 or kept.append(empty(100))",
    "a cache that forgets": "kept = [*kept[-50:], empty(random.randrange(1, 9999))]",
    "a list for each epoch": "kept = [*kept[: step % 100], empty(100)]",
    "a workspace that doubles": "kept = empty(2 ** step.bit_length())",
    "a last copy of the weights": "step < 299 or kept.extend(empty(10_000) for _ in weights)",
    "a long last batch": "step < 299 or kept.extend(forward(100))",
}


def test_only_the_lines_that_keep_growing_are_named(run):
    """Each case has a line and a `kept` of its own, in one job."""
    cases = {**LEAKS, **SOUND}
    body = [
        f"{', '.join(f'kept{n}' for n in range(len(cases)))} = ([] for _ in range({len(cases)}))"
    ]
    body += ["for step in range(300):", "    forward(100)"]
    body += [f"    {line}".replace("kept", f"kept{n}") for n, line in enumerate(cases.values())]
    named = {list(cases)[line - 3] for line in lines(run("\n".join(body)))}
    assert named == set(LEAKS)


@pytest.mark.parametrize("steps", [3, 2000])
def test_a_sound_job_is_told_so(run, steps):
    errors = run(f"for _ in range({steps}): forward(3), time.sleep(0.15 / {steps})")
    assert NONE in errors
    assert findings(errors) == []


def test_an_out_of_memory_error_names_a_leak_that_began_late(run):
    errors = run(
        """
        for step in range(3000): forward()
        while True: forward(), kept.append(empty(1 << 20))
        """,
        *("--limit", "64MiB"),
        status=1,
    )
    error = errors[errors.index("OutOfMemoryError") : errors.index("Try: ")]
    assert lines(error) == [1]


def test_a_batch_that_is_too_large_is_no_leak(run):
    body = "for size in [1 << 10] * 50 + [1 << 20]: [empty(size) for _ in range(100)]"
    errors = run(body, "--limit", "64MiB", status=1)
    assert "The lines with the most live bytes" in errors
    assert findings(errors) == []


def test_threads_are_followed_and_odd_names_stay_on_their_line(run):
    body = """
        import threading
        def lëak_漢():
            for _ in range(2000): forward(2), kept.append(empty(8))
        threads = [threading.Thread(target=lëak_漢) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    (found,) = findings(run(body, name="a\n😀.py"))
    assert found.startswith(f"lëak_漢 (a?😀.py:{FIRST_LINE + 2})")


def test_its_memory_does_not_grow_with_the_run_or_with_new_code():
    source = """
        import millpond
        from millpond import _native
        USE = "_native.free(_native.allocate(-1, 8, 0, 'job'))"
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        def run(steps):
            block = _native.allocate(-1, 1, 0, "job")
            for step in steps:
                block, old = _native.allocate(-1, step + 1, 0, "job"), block
                _native.free(old)
                exec(compile(USE, f"{step}.py", "exec"))
        run(range(70_000))
        before = resident()
        run(range(70_000, 140_000))
        print(resident() - before)
    """
    assert int(program(source, MILLPOND="leaks").stdout) < 2 * MIB


def test_each_library_and_gpu_has_its_own_findings(machine):
    pytest.importorskip("torch"), pytest.importorskip("cupy")
    source = """
        import cupy, torch
        kept = []
        for _ in range(50):
            kept += [torch.empty(256, device="cuda"), cupy.cuda.alloc(2048)]
    """
    errors = machine.run(source, may_fork=False, MILLPOND="leaks", RANK="5").stderr
    assert re.search(r"rank 5 \(process \d+\) on cuda:0", errors)
    assert [found.split(": ")[-1] for found in findings(errors)] == [
        "100.00 KiB of cupy",
        "50.00 KiB of torch",
    ]


def test_a_backward_pass_counts_for_the_line_that_was_last(simulated):
    pytest.importorskip("torch")
    source = """
        import sys, torch
        weight, kept = torch.empty(256, device="cuda", requires_grad=True), []
        for _ in range(50):
            doubled = weight * 2
            line = sys._getframe().f_lineno; doubled.backward(torch.empty(256, device="cuda"))
            kept.append(weight.grad); weight.grad = None
        print(line)
    """
    result = simulated.run(source, may_fork=False, MILLPOND="leaks")
    line = result.stdout.strip()
    assert findings(result.stderr) == [
        f"<module> (<string>:{line}), in a native thread: 50.00 KiB of torch"
    ]


def test_a_recordings_page_names_the_same_line(run, tmp_path):
    body = "for _ in range(50):\n  forward()\n  kept.append(empty(1024))"
    errors = run(body, "--record", tmp_path / "job.csv", "--stacks", name="<b>.py")
    assert lines(errors) == [2]
    assert main(["view", str(tmp_path / "job.csv")]) == 0
    table = re.search(r'(?s)<table id="leaks">.*?</table>', (tmp_path / "job.csv.html").read_text())
    (summary,) = re.findall("<summary>(.*?)</summary>", table[0])
    assert summary == f"main ({tmp_path}/&lt;b&gt;.py:{FIRST_LINE + 2})"
    assert "<td>50.00 KiB<td>" in table[0]


@pytest.mark.parametrize("is_leaking", [True, False])
def test_the_page_of_a_trace_with_no_stacks_or_times_goes_by_sizes(tmp_path, is_leaking):
    step = "alloc,t,999,0\nalloc,{0},100,0\nfree,t,999,0\n" + (
        "alloc,u,5,0\nfree,u,5,0\n" if is_leaking else "free,{0},100,0\n"
    )
    (tmp_path / "t.csv").write_text("op,id,bytes,stream\n" + "".join(map(step.format, range(99))))
    assert main(["view", str(tmp_path / "t.csv")]) == 0
    page = (tmp_path / "t.csv.html").read_text()
    assert ("No live bytes keep growing" in page) != is_leaking
    assert bool(re.search("<td>19.53 KiB in 1,000 events<td>.*100 bytes each", page)) == is_leaking


@pytest.mark.parametrize(("idle_seconds", "is_named"), [(1, True), (60, False)])
def test_the_page_passes_over_the_weights_of_a_process_that_was_then_idle(
    tmp_path, idle_seconds, is_named
):
    rows = ["# millpond recording 1", "op,id,bytes,stream,library,device,time,held,pool,stack"]
    rows += [f"alloc,{n},100,0,torch,0,{n * 10**6},,," for n in range(99)]
    rows += [f"free,{n},,,,0,{idle_seconds * 10**9},,," for n in range(99)]
    (tmp_path / "t.csv").write_text("\n".join(rows) + "\n")
    assert main(["view", str(tmp_path / "t.csv")]) == 0
    assert ('<table id="leaks">' in (tmp_path / "t.csv.html").read_text()) == is_named


def test_a_stack_is_not_asked_for_without_the_option():
    source = "import millpond; x = millpond.empty(8, device='cpu'); millpond.report()"
    result = command("run", "-c", source)
    assert "The largest live blocks" in result.stdout
    assert result.stderr == ""


def test_an_out_of_memory_error_names_a_line_whose_list_was_once_emptied(run):
    body = "for step in range(9999): kept = [*kept, empty(1 << 16)] if step != 400 else []"
    errors = run(body, "--limit", "64MiB", status=1)
    assert lines(errors[errors.index("OutOfMemoryError") : errors.index("Try: ")]) == [0]


def test_a_cell_is_not_taken_for_an_earlier_one_at_its_address(run):
    body = """
        for cell in range(100):
            env = {"empty": empty, "out": kept if cell == 99 else [], "n": 1 + cell // 99 * 999}
            exec(compile("for _ in range(n): out.append(empty(9))", f"<cell {cell}>", "exec"), env)
    """
    (found,) = findings(run(body))
    assert "(<cell 99>:1)" in found


@pytest.mark.parametrize(
    "source", ["{}def work():\n return empty(9)", "def work():\n{} return empty(9)"]
)
def test_a_function_is_not_taken_for_an_earlier_version_at_its_address(run, source):
    body = rf"""
        import marshal, types
        texts = [{source!r}.format("\n" * blank) for blank in range(30)]
        versions = [marshal.dumps(compile(text, __file__, "exec").co_consts[0]) for text in texts]
        for version in versions:
            work = None
            work = types.FunctionType(marshal.loads(version), globals())
            for _ in range(999 if version is versions[-1] else 1): kept.append(work())
    """
    assert "work (job.py:31)" in findings(run(body))[0]


def test_an_installed_constructor_does_not_hide_the_users_line(run, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/box.py").write_text(
        "class Box:\n def __init__(self, empty): self.array = empty(9)"
    )
    body = f"""
        import sys; sys.path.append("{tmp_path}/site-packages"); from box import Box
        for _ in range(999): kept.append(Box(empty))
    """
    assert lines(run(body)) == [1]


@pytest.mark.parametrize("folder", ["my-packages", "lib/python3-tools"])
def test_a_folder_that_only_looks_like_an_installed_ones_is_the_users(run, tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    errors = run("for _ in range(99): kept.append(empty(8))", name=f"{folder}/job.py")
    assert findings(errors)[0].startswith("main (job.py:")
