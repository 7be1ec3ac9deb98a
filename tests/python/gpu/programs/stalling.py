"""Shared by the programs that work beside a kernel that waits for a signal."""

import contextlib
import sys

import cupy
import cupyx
import torch

import millpond

MIB = 2**20
FRAME = 64 * MIB
POLL = """extern "C" __global__ void poll(volatile int* flags) {
    unsigned long long began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (flags[0] == 0 && now - began < 10000000000ULL);
    flags[1] = flags[0];
}"""
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def filled(size, value=1):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def peak_held():
    return millpond.stats().peak_held_bytes


class Poller:
    """A kernel that waits, for at most 10 s, until a flag in pinned memory is set."""

    def __init__(self, stream=None):
        self.flags = cupyx.zeros_pinned(2, "int32")
        self.stream = stream or cupy.cuda.Stream(non_blocking=True)
        self.kernel = cupy.RawKernel(POLL, "poll")
        with self.waiting():  # Loading a kernel waits for the GPU.
            pass

    def launch(self):
        self.flags[:] = 0
        self.kernel((1,), (1,), (cupy.uint64(self.flags.ctypes.data),), stream=self.stream)

    def check(self):
        self.stream.synchronize()
        assert self.flags[1] == 1, "something waited for the kernel, which ran out of time"

    @contextlib.contextmanager
    def waiting(self):
        self.launch()
        yield
        self.flags[0] = 1
        self.check()

    def signal_from(self, stream):
        with stream:
            one = cupy.empty(256 * MIB, "uint8")
            one.data.memset_async(0, 4)
            one.data.memset_async(1, 1)
            one.data.copy_to_host_async(self.flags.ctypes.data, 4)


def pass_frames(count, between=lambda: None):
    for _ in range(count):
        cupy.asarray(filled(FRAME)).data.memset_async(0, MIB)
        between()
        torch.cuda.current_stream().synchronize()


def run_case():
    CASES[sys.argv[1]]()
    assert millpond._native.tap_info()[3], "the tap does not see submissions"
