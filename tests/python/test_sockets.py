"""The server behind sharing and lending, beside careless programs and other users."""

import contextlib
import os
import socket
import struct
import time

import pytest

import millpond
from support.cards import answer, figures_of, socket_names
from support.peers import eventually

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
OPEN = struct.pack("2Q", 0, 1)
SOCKETS = """
    import resource, socket
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    new_socket = lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    def fill_queue(name):
        for count in range(3000):
            with new_socket() as caller:
                caller.setblocking(False)
                if caller.connect_ex(name) != 0: return count
        return count
    def numbers_of(part):
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        return [int(link.name) for link in links if part in os.readlink(link)]
    None
"""


@pytest.fixture
def sender(card):
    process = card.process("visible=off")
    process(SOCKETS)
    return process


@pytest.fixture
def stranger(card):
    process = card.process()
    process(SOCKETS)
    process("os.setuid(65534)")
    return process


def share(sender, device="cpu"):
    """A handle's bytes, and the name at which its sender listens."""
    data = sender("bytes(millpond.share(millpond.empty(8, 'uint8', device=where)))", where=device)
    return data, "\0millpond-{:x}-{:x}".format(*struct.unpack("2Q", data[8:24]))


def connect(name):
    caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    caller.settimeout(30)
    caller.connect(name)
    return caller


def opens(caller, data):
    caller.send(OPEN + data)
    return struct.unpack_from("Qi", caller.recv(4096)) == (1, 0)


def test_the_threads_of_a_sender_and_a_receiver_take_no_signal(card, sender):
    receiver = card.process("visible=off")
    receiver("array = millpond.Handle(data).open()\nNone", data=share(sender)[0])
    for process in (sender, receiver):
        process("""
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.05)
            signal.sigwait([signal.SIGUSR1])
        """)


def test_a_sender_that_can_start_no_thread_holds_memory_until_its_receiver_exits(card, sender):
    data, name = share(sender, 0)
    sender("""
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        None
    """)
    receiver = card.process()
    receiver(SOCKETS)
    source = (
        "link = new_socket()\nlink.connect(name), link.send(data), link.recv(999), link.close()"
    )
    receiver(source, name=name, data=OPEN + data)
    time.sleep(0.2)
    assert sender("shared_bytes(0)") == 8
    receiver.kill()
    eventually(lambda: sender("shared_bytes(0)") == 0)


def test_receivers_leave_a_sender_descriptors_and_wait_for_their_place(sender):
    sender("resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    data, name = share(sender)
    descriptors = sender("open_descriptors()")
    with contextlib.ExitStack() as stack:
        *others, last = (stack.enter_context(connect(name)) for _ in range(100))
        eventually(lambda: sender("open_descriptors()") >= descriptors + 32)
        time.sleep(0.2)
        assert sender("open_descriptors()") <= descriptors + 2 * 32
        for caller in others:
            caller.close()
        assert opens(last, data)


def test_a_sender_leaves_a_socket_alone_that_has_taken_its_number(sender):
    _, name = share(sender)
    source = """
        named = lambda number: socket.fromfd(number, 1, 5).getsockname() == name.encode()
        (number,) = filter(named, numbers_of("socket:"))
        own = socket.socket(socket.AF_UNIX)
        own.bind(""), own.listen(), own.settimeout(0), os.dup2(own.fileno(), number)
        (client := socket.socket(socket.AF_UNIX)).connect(own.getsockname())
        new_socket().connect_ex(name)  # Wakes the server.
        time.sleep(0.2)
        bool(own.accept())
    """
    assert sender(source, name=name)


def test_a_sender_hands_out_no_file_that_has_taken_the_number_of_its_own(card, sender, tmp_path):
    sender("array = millpond.empty(8, 'uint8', device='cpu')\npools = numbers_of('memfd:')\nNone")
    data, _ = share(sender)
    (private := tmp_path / "private").write_bytes(bytes(2**22))
    source = """
        (number,) = set(numbers_of("memfd:")) - set(pools)
        os.dup2(os.open(private, os.O_RDWR), number)
    """
    sender(source, private=private)
    with pytest.raises(millpond.DeviceError, match="Bad file descriptor"):
        card.process()("millpond.Handle(data).open()", data=data)


@needs_root
@pytest.mark.parametrize("serves", ["receivers", "neighbours"])
def test_another_users_connections_do_not_slow_a_server(card, stranger, serves):
    job = card.process(live=1)
    data, name = share(job)
    message = OPEN + data
    if serves == "neighbours":
        (name,) = ("\0" + name[1:] for name in socket_names(job.process.pid))
        message = b"mpnear01" + bytes(32)
    job.stop()
    if stranger("fill_queue(name)", name=name) < 2999:
        pytest.skip("this kernel's queues are too short to show a delay")
    with connect(name) as caller:
        caller.send(message)
        start = time.monotonic()
        job.resume()
        assert caller.recv(4096)
        assert time.monotonic() - start < 1.5


@needs_root
@pytest.mark.parametrize("queue", ["open", "full", "none"])
def test_another_users_names_do_not_delay_a_request(card, stranger, queue):
    holder, asker = card.process(idle=3000), card.process(live=1)
    rows = millpond._native.list_processes()
    (gpu,) = (gpu[4:] for pid, _, _, gpu, _ in rows if pid == holder.process.pid)
    source = """
        taken = {name: new_socket() for name in names}
        for name, listener in taken.items():
            listener.bind(name)
            if queue != "none": listener.listen(1 if queue == "full" else 100)
            if queue == "full": fill_queue(name)
        None
    """
    names = [f"\0millpond.0.{name}" for name in (f"turn.{gpu}", f"lender.{gpu}.0.1")]
    stranger(source, names=names, queue=queue)
    for lends in (False, True):
        holder("millpond._native.set_lends(lends)", lends=lends)
        did_fit, seconds = asker("timed(fits, 3000)")
        assert (did_fit, seconds < 1.5) == (lends, True)
    assert figures_of(holder)["held_bytes"] < 3000 << 20


@needs_root
def test_another_user_at_a_dead_senders_name_does_not_hang_a_receiver(card, sender, stranger):
    data, name = share(sender)
    sender.kill()
    stranger("taken = new_socket()\ntaken.bind(name), taken.listen(1), fill_queue(name)", name=name)
    receiver = card.process()
    receiver.start("millpond.Handle(data).open()", data=data)
    with pytest.raises(millpond.DeviceError, match="takes no more connections"):
        answer(receiver)
