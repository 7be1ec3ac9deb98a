"""Held beside live: for a PyTorch and CuPy job on a GPU, or else on the host and for a trace."""

import importlib.util
import random
from pathlib import Path

import numpy

import millpond
from millpond.cli.replay import replay
from millpond.traces.source import Trace

MIB = 2**20


def show(job: str, live: int, held: int) -> None:
    print(f"{job}\n  live {live / MIB:,.0f} MiB, held {held / MIB:,.0f} MiB ({held / live:.3f} x)")


def filter_then_train() -> None:
    import cupy
    import torch

    layers = [torch.nn.Conv2d(1, 64, 3), torch.nn.ReLU(), torch.nn.Conv2d(64, 1, 3)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(10):
        frames = cupy.random.standard_normal((32, 1, 2048, 2048), dtype="float32")
        spectra = cupy.abs(cupy.fft.fft2(frames, norm="ortho"))[..., ::4, ::4].copy()
        del frames
        model(torch.from_dlpack(spectra)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fill_on_four_streams() -> None:
    sizes = random.Random(0)
    streams = [millpond.new_stream("cpu") for _ in range(4)]
    for step in range(16):
        stream = streams[step % len(streams)]
        arrays = [millpond.empty(sizes.randrange(MIB, 24 * MIB), stream=stream) for _ in range(8)]
        views = list(map(numpy.asarray, arrays))
        stream.enqueue(lambda views=views, step=step: [view.fill(step) for view in views])
        stream.synchronize()
        if any(view[-1] != step for view in views):
            raise SystemExit("an array was overwritten")
        del arrays, views


def main() -> None:
    millpond.install()
    has_libraries = all(map(importlib.util.find_spec, ["torch", "cupy"]))
    if has_libraries and millpond.is_cuda(millpond.default_stream()):
        filter_then_train()
        stats = millpond.stats()
        show("CuPy filters, PyTorch trains", stats.peak_live_bytes, stats.peak_held_bytes)
        return
    fill_on_four_streams()
    stats = millpond.stats("cpu")
    show("NumPy on four streams of the host device", stats.peak_live_bytes, stats.peak_held_bytes)
    result = replay(Trace(Path(__file__).parents[1] / "benchmarks/traces/fft_then_train.csv.xz"))
    job = "A PyTorch and CuPy job, recorded on an H100 and replayed"
    show(job, result["peak_live_bytes"], result["peak_held_bytes"])


if __name__ == "__main__":
    main()
