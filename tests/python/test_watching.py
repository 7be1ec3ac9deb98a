"""`ps`, `top` and `trim`, and the thread that answers them."""

import contextlib
import json
import os
import pty
import random
import select
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest

from millpond.cli import main
from support import MIB, command, program
from support.cards import SIMULATED_CONTEXT, answer, figures_of, socket_names
from support.peers import eventually

PROTOCOL = b"mpnear01"
DESCRIBE = PROTOCOL + bytes(32)


@pytest.fixture
def ps(capsys):
    """The rows, or the table's heading and lines, of one process."""

    def run(pid, as_json=True):
        assert main(["ps", "--json"] if as_json else ["ps"]) == 0
        output = capsys.readouterr().out
        if as_json:
            return [row for row in json.loads(output) if row["pid"] == pid]
        return [line for line in output.splitlines() if line.split()[0] in ("PID", str(pid))]

    return run


@contextlib.contextmanager
def impostor(reply, lends_on=None):
    """Stands in for a process of another version, which answers every question so."""
    token = f"{os.getpid()}.{random.getrandbits(64)}"
    roles = ["process", *([f"lender.{lends_on.removeprefix('GPU-')}"] if lends_on else [])]

    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as caller, contextlib.suppress(ConnectionError):
                    caller.recv(100)
                    caller.send(reply)

    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)) for _ in roles
        ]
        for role, listener in zip(roles, sockets, strict=True):
            listener.bind(f"\0millpond.{os.geteuid()}.{role}.{token}")
            listener.listen()
        thread = threading.Thread(target=serve, args=sockets[:1])
        thread.start()
        stack.callback(thread.join)
        stack.callback(sockets[0].shutdown, socket.SHUT_RDWR)
        yield


def call(peer):
    (name,) = (name for name in socket_names(peer.process.pid) if ".process." in name)
    caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    caller.settimeout(30)
    caller.connect("\0" + name[1:])
    return caller


def test_ps_gives_each_pool_of_a_process_by_library(card, ps):
    job = card.process(live=64, idle=128, cards=("card", "other"))
    job("hold(32, 0, 'cupy'), hold(16, 1), hold(16, millpond._native.HOST)")
    rows = {row["device"]: row for row in ps(job.process.pid)}
    assert set(rows) == {"cuda:0", "cuda:1", "cpu"}
    first = rows["cuda:0"]
    assert (first["live_bytes"], first["held_bytes"]) == (96 * MIB, job("held()") * MIB)
    assert first["by_library"] == {"job": 64 * MIB, "cupy": 32 * MIB}
    assert "multiprocessing" in first["command"]
    assert len({first["gpu"], rows["cuda:1"]["gpu"], None}) == 3
    assert rows["cpu"]["gpu"] is None
    heading, *lines = ps(job.process.pid, as_json=False)
    (line,) = (line for line in lines if "cuda:0" in line)
    assert line.index("96.00 MiB") + len("96.00 MiB") == heading.index("LIVE") + len("LIVE")
    assert line.index("job 64.00 MiB, cupy 32.00 MiB") == heading.index("BY LIBRARY")


def test_nvml_adds_the_other_processes_and_the_totals(card):
    job, stranger = card.process(live=64), card.process()
    stranger("allocate_natively(500)")
    rows = {
        row["pid"]: row for row in json.loads(command("ps", "--json", **card.with_nvml()).stdout)
    }
    ours, theirs = rows[job.process.pid], rows[stranger.process.pid]
    assert (ours["millpond"], ours["total_bytes"]) == (True, 64 * MIB + SIMULATED_CONTEXT)
    assert (theirs["millpond"], theirs["total_bytes"]) == (False, 500 * MIB + SIMULATED_CONTEXT)
    assert (theirs["gpu"], theirs["held_bytes"]) == (ours["gpu"], None)


def test_an_out_of_memory_error_names_the_processes(card):
    job, stranger = card.process(idle=992), card.process()
    stranger("allocate_natively(2016)")
    source = "from support.cards import *; allocate_natively(224); hold(64); hold(1024)"
    error = program(source, status=1, **card.with_nvml()).stderr
    assert (
        "256.00 MiB  outside the pool, this process's context and native libraries\n"
        f"     2.00 GiB  process {stranger.process.pid}\n"
        f"     1.00 GiB  process {job.process.pid}\n"
        "The largest"
    ) in error


def test_trim_makes_any_process_give_back_what_is_idle(card, capsys):
    job = card.process("keep=1GiB", live=64, idle=512)
    assert main(["trim", str(job.process.pid)]) == 0
    assert capsys.readouterr().out == f"Process {job.process.pid} gave back 512.00 MiB.\n"
    assert job("held(), millpond.stats(0).live_bytes") == (64, 64 * MIB)


def test_trim_says_why_it_cannot(card, capsys):
    unused, capturing = card.process(), card.process(idle=64)
    capturing("""
        stream = millpond.new_stream(0)
        driver().cuStreamBeginCapture_v2(ctypes.c_void_p(stream.handle), 0)
    """)
    reasons = {unused.process.pid: "has used", capturing.process.pid: "capturing"}
    reasons[2**40] = "not a process id"
    for pid, reason in reasons.items():
        assert main(["trim", str(pid)]) == 1
        assert reason in capsys.readouterr().err
    assert capturing("held(), driver().simTakeViolations()") == (64, 0)


def test_a_stopped_process_is_listed_as_silent(card, ps):
    job = card.process(live=64)
    job.stop()
    (row,) = ps(job.process.pid)
    assert (row["millpond"], row["device"], row["held_bytes"]) == (True, None, None)
    assert "no answer" in ps(job.process.pid, as_json=False)[1]


def test_figures_of_a_newer_process_are_shown(ps):
    figures = {b"held_bytes": 1, b"paused_bytes": 2048, b"by_tag/kv/\xff\x1b[2J\n": 3, b"pid": 1}
    reply = PROTOCOL + struct.pack("=Qi16sqQ", 1, 7, b"u" * 16, 0, len(figures))
    for name, value in figures.items():
        reply += struct.pack("=Q", len(name)) + name + struct.pack("=Q", value)
    with impostor(reply + b"a later field"):
        (row,) = (row for row in ps(os.getpid()) if row["device"] == "cuda:7")
        heading, *lines = ps(os.getpid(), as_json=False)
    assert (row["paused_bytes"], row["by_tag"]) == (2048, {"kv/\\xff\x1b[2J\n": 3})
    assert "PAUSED" in heading
    assert any("2.00 KiB" in line and r"kv/\xff\x1b[2J\n 3 B" in line for line in lines)


@pytest.mark.parametrize("reply", [b"mpnear99" + bytes(8), PROTOCOL + b"\xff" * 99, b"?", b""])
def test_a_lender_that_cannot_be_understood_is_passed_over(card, ps, reply):
    lender, asker = card.process("lend", idle=3000), card.process()
    with impostor(reply, lends_on=ps(lender.process.pid)[0]["gpu"]):
        assert asker("fits(3000), fits(3000)") == (True, False)
        assert ps(lender.process.pid)


def test_malformed_messages_are_dropped_and_harm_nothing(card):
    job = card.process("lend", live=64, idle=512)
    descriptors = job("open_descriptors()")
    chance = random.Random(1)
    unknown_kind = PROTOCOL + b"\x07" + bytes(31)
    messages = [DESCRIBE[:size] for size in range(len(DESCRIBE))]
    messages += [unknown_kind, b"mpnear99\x02" + bytes(31), b"\xff" * 150_000]
    messages += [chance.randbytes(chance.randrange(1, 80)) for _ in range(50)]
    for message in messages:
        with call(job) as caller:
            socket.send_fds(caller, [message], [0, 1, 2])
            assert caller.recv(100) == b""
    with call(job) as caller:
        caller.send(DESCRIBE)
        assert caller.recv(1000).startswith(PROTOCOL)
    assert job("held()") == 576
    eventually(lambda: job("open_descriptors()") == descriptors)


def test_callers_that_say_nothing_get_few_descriptors_and_not_for_long(card):
    job = card.process(live=64)
    descriptors = job("open_descriptors()")
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(call(job)) for _ in range(100)]
        eventually(lambda: job("open_descriptors()") > descriptors)
        assert job("open_descriptors()") <= descriptors + 16
        assert callers[0].recv(1) == b""
    eventually(lambda: figures_of(job))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_another_user_neither_sees_nor_asks_a_process(card):
    lender, stranger = card.process("lend", idle=3000), card.process()
    (name,) = (name for name in socket_names(lender.process.pid) if ".process." in name)
    stranger("import gc, socket\nallocate_natively(2), os.seteuid(54321)")
    assert not stranger("fits(3000)")
    assert {row[0] for row in stranger("millpond._native.list_processes()") if row[1]} == {
        stranger.process.pid
    }
    source = """
        caller, reply = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), b""
        caller.connect(name)
        with contextlib.suppress(ConnectionError): reply = caller.send(message) and caller.recv(99)
        reply
    """
    assert stranger(source, name="\0" + name[1:], message=DESCRIBE) == b""


def test_nothing_starts_before_the_first_allocation_or_when_hidden(card):
    threads = "[open(f'{t}/comm').read() for t in Path('/proc/self/task').iterdir()]"
    unused, hidden = card.process("lend"), card.process("visible=off", live=64)
    unused("millpond.install([]), millpond.stats(0), millpond.set_limit('1GiB')")
    for job in (unused, hidden):
        assert "millpond\n" not in job(threads)
        assert socket_names(job.process.pid) == set()
    unused("hold(1)")
    eventually(lambda: "millpond\n" in unused(threads))


def test_the_thread_takes_no_signal(card):
    card.process(live=1)("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)
        signal.sigwait([signal.SIGUSR1])
    """)


def test_a_forked_child_is_a_process_of_its_own(card, ps):
    parent = card.process()
    child = parent("""
        hold(16, millpond._native.HOST)
        end, held_open = os.pipe()
        if (child := os.fork()) == 0:
            hold(32, millpond._native.HOST)
            os.close(held_open), pipe.recv(), os._exit(0)
        os.close(held_open), os.read(end, 1)
        child
    """)
    assert [ps(pid)[0]["live_bytes"] for pid in (parent.process.pid, child)] == [16 * MIB, 32 * MIB]
    parent.kill()
    assert socket_names(parent.process.pid) == set()
    parent.pipe.send("end")
    eventually(lambda: socket_names(child) == set())


def test_a_program_may_close_all_descriptors_and_use_their_numbers(card):
    job = card.process("lend")
    job("""
        import socket
        use(3000)
        ours = {int(n) for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")}
        ours = [n for n in ours if "socket" in os.readlink(f"/proc/self/fd/{n}")]
        ours = [n for n in ours if "millpond." in str(socket.fromfd(n, 1, 5).getsockname())]
        assert len(ours) == 2
        own = socket.socket(socket.AF_UNIX)
        own.bind(""), own.listen(), own.settimeout(0)
        for number in ours: os.dup2(own.fileno(), number)
        (client := socket.socket(socket.AF_UNIX)).connect(own.getsockname())
        is_own = lambda: all(os.path.sameopenfile(number, own.fileno()) for number in ours)
        if os.fork() == 0: os._exit(0 if is_own() else 1)
        assert os.wait()[1] == 0
        None
    """)
    asker = card.process()
    eventually(lambda: asker("fits(3000)"), 30)
    assert job("is_own(), bool(own.accept())") == (True, True)


def test_a_job_with_no_descriptor_to_spare_runs_unseen(card):
    job = card.process("patience=1000")
    job("""
        import gc, resource
        allocate_natively(2), millpond.stats(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    """)
    assert job("fits(3000), fits(3000)") == (True, False)
    assert socket_names(job.process.pid) == set()


def test_a_process_exits_cleanly_while_it_is_being_asked(card):
    watcher = card.process()
    watcher("""
        def pester(pid):
            with contextlib.suppress(ValueError, millpond.DeviceError):
                while True: millpond._native.trim_process(pid)
        None
    """)
    source = "from support.cards import *; use(64); print(flush=True); [use(64) for _ in range(99)]"
    environment = {**os.environ, **card.environment()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    for _ in range(3):
        job = subprocess.Popen(
            [sys.executable, "-c", source], env=environment, stdout=subprocess.PIPE
        )
        job.stdout.readline()
        watcher.start("pester(pid)", pid=job.pid)
        job.communicate(timeout=60)
        assert job.returncode == 0
        answer(watcher)


def test_top_follows_a_process_until_ctrl_c(card):
    pytest.importorskip("rich")
    job = card.process()
    job("hold(64, 0, '[red]\\x1b[9m')")
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "LINES": "500"}
    words = [sys.executable, "-m", "millpond", "top", "--interval", "0.1"]

    def read_until(text):
        shown = b""
        while text not in shown:
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 65536)

    with subprocess.Popen(words, stdout=terminal, env=environment) as top:
        try:
            read_until(rb"[red]\x1b[9m 64.00 MiB")
            job("hold(123, 0, 'later')")
            read_until(b"later 123.00 MiB")
            top.send_signal(signal.SIGINT)
            read_until(b"\x1b[?1049l")  # The terminal has its own screen back.
            assert top.wait(60) == 0
        finally:
            top.kill()
            os.close(screen)
            os.close(terminal)


def test_top_says_what_it_lacks(capsys, monkeypatch):
    pytest.importorskip("rich")
    assert main(["top", "--interval", "nan"]) == 1
    assert "--interval" in capsys.readouterr().err
    assert main(["top"]) == 1
    assert "needs a terminal" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "rich", None)
    assert main(["top"]) == 1
    assert "pip install rich" in capsys.readouterr().err
