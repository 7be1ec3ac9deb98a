"""Work beside a busy stream that is none of its business, and limits that must not cost time."""

import statistics

import cupy
import torch

from .tools import (
    GIB,
    KIB,
    MIB,
    Figures,
    case,
    figures,
    filled,
    held_by_both,
    host_ms,
    keep_busy,
    leave_free,
    timed,
    warm_ms,
)

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}"""
_spin = cupy.RawKernel(_SPIN, "spin")


def _keep_cupy_busy(seconds: float) -> None:
    _spin((1,), (1,), (cupy.int64(seconds * 1.98e9),))


def _pass_frame(size: int) -> None:
    cupy.asarray(filled(size)).data.memset_async(0, MIB)


@case
def urgent_plain_cupy_stream() -> Figures:
    """A 1 ms request beside 30 ms of background work, both on blocking streams."""
    slow, urgent, times = cupy.cuda.Stream(), cupy.cuda.Stream(), []

    def request() -> None:
        with urgent:
            for size in 256, 64, 96:
                _image = cupy.zeros(size * MIB, "uint8")
                _keep_cupy_busy(3e-4)
        urgent.synchronize()

    for _ in range(10):
        with slow:
            scratch = cupy.zeros(512 * MIB, "uint8")
            _keep_cupy_busy(0.03)
            del scratch
        times.append(host_ms(request))
        torch.cuda.synchronize()
    return figures(statistics.median(times[3:]), held_by_both())


@case
def torch_stream_per_request() -> Figures:
    """A new stream for each small request, so that PyTorch's 32 take turns."""

    def requests(count: int) -> None:
        for _ in range(count):
            with torch.cuda.stream(torch.cuda.Stream()):
                filled(24 * MIB).neg()[0].item()

    return figures(warm_ms(requests, 1600))


@case
def frames_beside_a_long_kernel() -> Figures:
    """PyTorch hands 64 MiB frames to CuPy, while an unrelated stream is busy for 0.3 s."""

    def frames(count: int) -> None:
        for _ in range(count):
            _pass_frame(64 * MIB)
            torch.cuda.current_stream().synchronize()

    background = torch.cuda.Stream()
    frames(4)
    keep_busy(1e-4)
    torch.cuda.synchronize()
    with torch.cuda.stream(background):
        keep_busy(0.3)
    return figures(statistics.median(host_ms(frames, 300) for _ in range(9)), held_by_both())


@case
def frames_with_the_host_ahead() -> Figures:
    """Frames on one busy stream, in a process that has made a side stream and never uses it."""

    def frames(count: int) -> None:
        for _ in range(count):
            _pass_frame(16 * MIB)
            keep_busy(1e-3)

    torch.cuda.Stream()
    return figures(warm_ms(frames, 160), held_by_both())


@case
def empty_cache_beside_a_long_kernel() -> Figures:
    """A handler of small tensors ends in empty_cache, which has nothing to give back."""
    weights, background, times = filled(4 * KIB), torch.cuda.Stream(), []

    def request() -> None:
        (weights + 1)[0].item()
        torch.cuda.empty_cache()

    for _ in range(8):
        with torch.cuda.stream(background):
            keep_busy(0.03)
        times.append(host_ms(request))
        torch.cuda.synchronize()
    return figures(statistics.median(times[2:]))


@case
def fraction_with_a_prefetcher() -> Figures:
    """The job has been given 4 GiB of a shared card, and its host runs ahead."""
    torch.cuda.set_per_process_memory_fraction(4 * GIB / torch.cuda.mem_get_info()[1])
    copier, worker = torch.cuda.Stream(), torch.cuda.current_stream()
    filled(KIB)
    keep_busy(1e-4)

    def steps() -> None:
        for _ in range(60):
            with torch.cuda.stream(copier):
                batch = filled(256 * MIB)
            worker.wait_stream(copier)
            batch.record_stream(worker)
            keep_busy(0.008)

    return figures(timed(steps))


@case
def library_probes_for_a_workspace() -> Figures:
    """Between steps of 16 GiB, a library asks for nearly all the card, and settles for 1 GiB."""
    runtime, total = cupy.cuda.runtime, torch.cuda.mem_get_info()[1]

    def step() -> None:
        [filled(GIB) for _ in range(16)]
        try:
            workspace = runtime.malloc(total - 64 * MIB)
        except runtime.CUDARuntimeError:
            workspace = runtime.malloc(GIB)
        runtime.free(workspace)

    return figures(statistics.median(timed(step) for _ in range(4)))


@case
def first_kernels_on_a_full_card() -> Figures:
    """Sixty kernels run for the first time, with 300 MiB of the card free."""
    names = ("sin", "cos", "tan", "exp", "log", "tanh", "sigmoid", "sqrt")
    names += ("abs", "neg", "floor", "ceil", "erf", "asin", "atan")
    kinds = torch.half, torch.bfloat16, torch.float, torch.double
    inputs = [torch.ones(KIB, device="cuda", dtype=kind) for kind in kinds]
    filled(2 * GIB)
    keep_busy(1e-4)
    leave_free(300 * MIB)

    def steps() -> None:
        for name in names:
            for x in inputs:
                filled(2 * GIB)
                keep_busy(0.002)
                getattr(x, name)()

    return figures(timed(steps))
