"""Send tensors to a child over UCX, by shared memory alone. usage: over_ucx.py ENDPOINT_LIBRARY

It prints what arrived wrong, the protocols, and whether CUDA's IPC handles were used.
"""

import ctypes
import json
import multiprocessing
import os
import re
import signal
import sys

import libucx

MIB = 1 << 20
os.environ["UCX_TLS"] = "self,sm,cuda_copy,cuda_ipc"


def pattern(size, seed):
    return (torch.arange(size // 4, dtype=torch.int32, device="cuda") * 7).add_(seed)


def connect():
    libucx.load_library()
    library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    address = ctypes.create_string_buffer(4096)
    assert library.start(address, ctypes.c_size_t(len(address))) == 0
    pipe.send(address.raw)
    assert library.connect_to(pipe.recv()) == 0
    pipe.send("connected")
    assert answer(library) == "connected"
    return library


def answer(library):
    while not pipe.poll():
        library.make_progress()
    return pipe.recv()


def span_of(tensor):
    torch.cuda.synchronize()
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)


def receive_all():
    torch.zeros(1, device="cuda")
    ucx = connect()
    while order := answer(ucx):
        size, seed = order
        tensor = torch.zeros(size // 4, dtype=torch.int32, device="cuda")
        assert ucx.receive_bytes(*span_of(tensor)) == 0
        pipe.send((torch.equal(tensor, pattern(size, seed)), ucx.count_opened_handles()))


def send_all():
    report = {"wrong": [], "protocols": [], "opened": False}

    def send(tensor, name):
        seed = len(name)
        tensor.copy_(pattern(tensor.nbytes, seed))
        pipe.send((tensor.nbytes, seed))
        text = ctypes.create_string_buffer(1024)
        assert ucx.send_bytes(*span_of(tensor), text, ctypes.c_size_t(len(text))) == 0
        is_right, opened = answer(ucx)
        report["wrong"] += [] if is_right else [name]
        report["opened"] |= opened + ucx.count_opened_handles() > 0
        return re.sub(r"\{.*?\}|cfg#\d+|[\d.]+ (MB/s|us)", "", text.value.decode())

    def empty(size):
        return torch.empty(size // 4, dtype=torch.int32, device="cuda")

    small, neighbour, first = empty(600_000), empty(20 * MIB + 512), empty(64 * MIB)
    ucx = connect()
    report["protocols"] += [send(first, "made before UCX"), send(small, "small")]
    report["opened_early_blocks"] = report["opened"]
    addresses = []
    for turn in range(1, 5):
        addresses.append(first.data_ptr())
        del first
        torch.cuda.empty_cache()
        report["protocols"].append(send(first := empty(64 * MIB), "after a trim" + "." * turn))
    report["reused_an_address"] = len({*addresses, first.data_ptr()}) <= len(addresses)
    del first
    # Later blocks overlap parts of earlier ones, with no unmapping in between.
    for before, size in (0, 32), (16, 40), (0, 4), (0, 48), (8, 56):
        blocks = empty(before * MIB), empty(size * MIB)
        send(blocks[1], f"{size} MiB after {before}" + "." * size)
        del blocks
    send(neighbour, "kept throughout")
    pipe.send(None)
    print(json.dumps(report), flush=True)


pipe, childs = multiprocessing.Pipe()
child = os.fork()
if child == 0:
    pipe, childs = childs, pipe
childs.close()
signal.alarm(100)

import torch  # noqa: E402

if child == 0:
    receive_all()
    os._exit(0)
send_all()
os._exit(os.waitpid(child, 0)[1] != 0)  # UCX's handlers at exit would find CUDA gone.
