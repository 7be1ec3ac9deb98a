"""Each case runs twice: the first round loads its kernels, which would hide a race."""

import warnings

import pytest
import torch

import millpond
from support import PROJECT, command, program

cupy = pytest.importorskip("cupy")
COUNT = 1 << 20
BUSY = 0.03


def quietly(function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*arguments)


TO_CUPY = {
    "convert": lambda tensor: millpond.convert(tensor, "cupy"),
    "from_dlpack": lambda tensor: cupy.from_dlpack(tensor),
    "asarray": cupy.asarray,
    "capsule": lambda tensor: cupy.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
    "old capsule": lambda tensor: quietly(cupy.fromDlpack, torch.to_dlpack(tensor)),
    "Array": lambda tensor: cupy.from_dlpack(millpond.asarray(tensor)),
    "Array's interface": lambda tensor: cupy.asarray(millpond.asarray(tensor)),
}
TO_TORCH = {
    "convert": lambda array: millpond.convert(array, "torch"),
    "from_dlpack": torch.from_dlpack,
    "as_tensor": lambda array: torch.as_tensor(array, device="cuda"),
    "capsule": lambda array: torch.from_dlpack(quietly(array.toDlpack)),
    "Array": lambda array: torch.from_dlpack(millpond.asarray(array)),
    "Array's interface": lambda array: torch.as_tensor(millpond.asarray(array), device="cuda"),
}


class TorchSide:
    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.scope = lambda: torch.cuda.stream(self.stream)

    def full(self, value):
        return torch.full((COUNT,), value, device="cuda")


class CuPySide:
    def __init__(self, **kind):
        self.stream = cupy.cuda.Stream(**(kind or {"non_blocking": True}))
        self.scope = lambda: self.stream

    def full(self, value):
        return cupy.full(COUNT, value, "float32")


def per_thread_side():
    return CuPySide(ptds=True)


ROUTES = [
    *(pytest.param(TorchSide, CuPySide, f, id=f"to cupy: {name}") for name, f in TO_CUPY.items()),
    *(pytest.param(CuPySide, TorchSide, f, id=f"to torch: {name}") for name, f in TO_TORCH.items()),
    pytest.param(TorchSide, per_thread_side, TO_CUPY["from_dlpack"], id="to per-thread"),
    pytest.param(TorchSide, per_thread_side, TO_CUPY["convert"], id="to per-thread: convert"),
    pytest.param(per_thread_side, TorchSide, TO_TORCH["convert"], id="from per-thread"),
]


@pytest.mark.parametrize(("producer", "consumer", "hand_over"), ROUTES)
def test_the_consumer_waits_for_the_writer(producer, consumer, hand_over):
    writer, reader = producer(), consumer()
    for _ in range(2):
        with writer.scope(), reader.scope():
            source = writer.full(0.0)
            torch.cuda.synchronize()
            millpond.sleep(BUSY, writer.stream)
            source += 7
            seen = hand_over(source[100:]) + 0
        torch.cuda.synchronize()
        assert float(seen.min()) == 7


@pytest.mark.parametrize(("producer", "consumer", "hand_over"), ROUTES)
def test_the_release_waits_for_the_consumer(producer, consumer, hand_over):
    writer, reader = producer(), consumer()
    for _ in range(2):
        with writer.scope(), reader.scope():
            borrowed = hand_over(writer.full(1.0)[100:])
            millpond.sleep(BUSY, reader.stream)
            seen = borrowed + 0
            del borrowed
            others = [writer.full(7.0) for _ in range(32)]
        torch.cuda.synchronize()
        assert (float(seen.max()), len(others)) == (1, 32)


def test_a_slow_fill_is_seen_every_time_and_the_host_does_not_wait():
    writer, reader = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    seen = []
    for _ in range(101):
        with torch.cuda.stream(writer):
            tensor = torch.zeros(1024, device="cuda")
            millpond.sleep(0.01)
            tensor.fill_(7)
        with reader:  # Outside the stream that wrote it.
            seen.append(millpond.convert(tensor, "cupy") + 0)
    assert not writer.query()
    reader.synchronize()
    assert {float(array.min()) for array in seen} == {7}


def test_the_stream_in_the_array_interface_is_waited_for():
    class Describes:
        pass

    writer, reader = cupy.cuda.Stream(non_blocking=True), millpond.new_stream()
    for _ in range(2):
        array, source = cupy.zeros(COUNT, "float32"), Describes()
        source.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": writer.ptr}
        torch.cuda.synchronize()
        with writer:
            millpond.sleep(BUSY)
            array += 7
        with millpond.use_stream(reader):
            assert millpond.convert(source, "torch").min().item() == 7


def test_a_block_waits_for_every_stream_that_used_it():
    maker, second, third = (torch.cuda.Stream() for _ in range(3))
    for _ in range(2):
        with torch.cuda.stream(maker):
            tensor = torch.zeros(COUNT, device="cuda")
        for stream, delay in ((third, BUSY), (second, 0)):
            stream.wait_stream(maker)
            tensor.record_stream(stream)
            with torch.cuda.stream(stream):
                millpond.sleep(delay)
                tensor.fill_(9)
        del tensor
        second.synchronize()
        with torch.cuda.stream(maker):
            fresh = torch.ones(COUNT, device="cuda")
        torch.cuda.synchronize()
        assert fresh.max().item() == 1


@pytest.mark.parametrize("limit", [[], ["--limit", "512MiB"]])
def test_the_hazards_are_all_right(limit):
    output = command("run", *limit, PROJECT / "benchmarks/hazards.py").stdout
    assert output.count("wrong in 0 of 10") == 9


def test_convert_and_record_stream_protect_the_stock_allocators_memory():
    program("""
        import cupy, millpond, torch
        side, other = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
        for _ in range(3):
            with side:
                array = millpond.convert(torch.ones(1 << 20, device="cuda"), "cupy")
                millpond.sleep(0.05)
                first = array + 0
            del array
            torch.full((1 << 20,), 7.0, device="cuda")

            array = cupy.ones(1 << 20, "float32")
            millpond.wait_stream(other, millpond.default_stream())
            millpond.record_stream(array[5:], other)
            with millpond.use_stream(other):
                millpond.sleep(0.05)
                second = array + 0
            del array
            cupy.full(1 << 20, 7.0, "float32")
            torch.cuda.synchronize()
            assert float(first.max()) == float(second.max()) == 1
        millpond.trim()
        assert torch.cuda.memory_allocated() == 0
    """)


def test_cupy_may_default_to_per_thread_streams():
    source = f"""
        import millpond; millpond.install()
        import runpy
        runpy.run_path({str(PROJECT / "benchmarks/hazards.py")!r}, run_name="__main__")
    """
    assert program(source, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1").stdout.count("in 0 of") == 9
