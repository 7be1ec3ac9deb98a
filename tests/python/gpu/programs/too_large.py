"""Jobs that do not fit their limit. Run each with `spill` set.

A case that is `as_with_room` must give, bit for bit, what it gives with no limit.
"""

import contextlib
import functools
import os
import threading
import time

import cupy
import torch
from stalling import MIB, Poller, case, run_case

import millpond

LIMIT = 640 * MIB
WIDTH, ROWS = 4096, 1024
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

ADD_THROUGH_TABLE = """extern "C" __global__ void add_through_table(float** table, int which) {
    table[which][blockIdx.x * blockDim.x + threadIdx.x] += 0.01f;
}"""


def figures():
    return millpond._native.spill_stats(0)


def on_host(tensor):
    return millpond._native.bytes_on_host(tensor.data_ptr())


def as_with_room(fetches="fetched_ahead_bytes"):
    """The case yields its results."""

    def add(results):
        @case
        @functools.wraps(results)
        def compare():
            runs = []
            for limit in None, LIMIT:
                millpond.trim()
                millpond.set_limit(limit)
                torch.manual_seed(0)
                runs.append([torch.as_tensor(result).detach().cpu() for result in results()])
                assert (figures()["peak_spilled_bytes"] > 0) == (limit is not None)
            assert all(result.isfinite().all() and result.any() for result in runs[0])
            assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))
            assert figures()[fetches] > 256 * MIB, figures()

    return add


def matrices(dtype=torch.float32, total=1024 * MIB):
    count = total // (WIDTH * WIDTH * dtype.itemsize)
    return [torch.randn(WIDTH, WIDTH, device="cuda", dtype=dtype).div_(64) for _ in range(count)]


def batch(dtype=torch.float32):
    return torch.randn(ROWS, WIDTH, device="cuda", dtype=dtype)


def through(weights, values, between=lambda index: None):
    for index, weight in enumerate(weights):
        between(index)
        values = torch.tanh(values @ weight)
    return values


@as_with_room()
def training_with_tied_weights_and_a_bias():
    layers = [torch.nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(16)]
    layers[-1].weight = layers[0].weight
    model = torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.GELU())))
    optimizer, values = (
        torch.optim.AdamW(model.parameters(), 1e-3, fused=True),
        batch(torch.bfloat16),
    )
    for _ in range(8):
        (loss := model(values).float().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss
    yield layers[0].weight


@as_with_room()
def views_and_batches_of_every_type():
    for dtype in torch.half, torch.float, torch.double, torch.cfloat:
        weights, values = matrices(dtype, 768 * MIB), batch(dtype)
        for _ in range(2):
            for weight in weights:
                yield (values @ weight.T)[:4]
                yield (values[:, 3:] @ weight[3:, 1:])[:4]
                yield torch.bmm(values.view(4, ROWS, -1), weight.view(4, -1, WIDTH))[:, 0]
                yield torch.addmm(values[0, :2048], values, weight[2048:].T)[:4]
        del weights, weight


@as_with_room("fetched_on_demand_bytes")
def weights_written_through_pointers_in_device_memory():
    weights, values = matrices(), batch()
    table = cupy.array([weight.data_ptr() for weight in weights], "uint64")
    add = cupy.RawKernel(ADD_THROUGH_TABLE, "add_through_table")
    for step in range(8):
        # The forecast has settled by then, so the weight's copy is on its way.
        def write(index, step=step):
            if step >= 3 and index % 5 == step % 5:
                add((64,), (256,), (table, cupy.int32(index)))

        yield through(weights, values, write)


@as_with_room()
def weights_written_in_place_by_copies_and_on_another_stream():
    weights, values, side = matrices(), batch(), torch.cuda.Stream()
    row = torch.full((WIDTH,), 0.01).pin_memory()

    def on_the_side(weight):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(1 << 22)
            weight[5].add_(0.01)
        torch.cuda.current_stream().wait_stream(side)

    writes = [lambda weight: None] * 3 + [
        lambda weight: weight[1:].mul_(1.01),
        lambda weight: weight[7].copy_(row, non_blocking=True),
        lambda weight: torch._foreach_add_([weight], 0.001),
        lambda weight: cupy.asarray(weight)[9].fill(0),
        lambda weight: (
            torch.mm(values[:2], weights[0], out=weight[:2]) if weight is not weights[0] else None
        ),
        on_the_side,
    ]
    for write in writes:
        yield through(weights, values, lambda index, write=write: write(weights[index]))


@as_with_room()
def compiled_code():
    weights, values = matrices(torch.bfloat16), batch(torch.bfloat16)
    layer = torch.compile(lambda values, weight: torch.tanh(values @ weight) * 1.5)
    for _ in range(4):
        for weight in weights:
            values = layer(values, weight)
        yield values


@as_with_room("moved_bytes")
def a_graph_whose_weights_move_after_its_capture():
    weights, values = matrices(total=384 * MIB), batch()[:64].clone()
    through(weights, values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = through(weights, values)
    others = matrices(total=768 * MIB)
    for _ in range(3):
        yield through(others, batch())
        weights[2].mul_(1.1)
        graph.replay()
        yield result
    with torch.cuda.graph(later := torch.cuda.CUDAGraph()):
        result = through(others, values)
    later.replay()
    yield result


@as_with_room()
def cupy_alone():
    random = cupy.random.RandomState(0)
    weights = [random.standard_normal((WIDTH, WIDTH), "float32") / 64 for _ in range(16)]
    values = random.standard_normal((ROWS, WIDTH), "float32")
    for _ in range(4):
        for weight in weights:
            values = cupy.tanh(values @ weight)
        yield values.get()


@case
def other_threads_count_while_pages_move():
    millpond.set_limit(LIMIT)
    counters = [torch.zeros(8 * MIB, dtype=torch.int32, device="cuda") for _ in range(16)]
    rounds, is_over = [0, 0], threading.Event()

    def count(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            while not is_over.is_set():
                for counter in counters[thread::2]:
                    counter.add_(1)[:4].cpu()
                rounds[thread] += 1

    torch.cuda.synchronize()
    threads = [threading.Thread(target=count, args=(thread,)) for thread in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(6):
            assert torch.ones(448 * MIB, dtype=torch.uint8, device="cuda").all()
            millpond.resume()
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    assert figures()["moved_bytes"] > 1024 * MIB and min(rounds) > 0
    assert all((counter == rounds[index % 2]).all() for index, counter in enumerate(counters))


@case
def a_stalled_stream_holds_no_request_up():
    millpond.set_limit(LIMIT)
    weights, poller = matrices(total=512 * MIB), Poller()
    with poller.waiting():
        more = matrices(total=512 * MIB)
    assert sum(map(on_host, more)) >= 384 * MIB and not any(map(on_host, weights))


@case
def a_full_card_has_room_for_the_job_its_kernels_and_a_librarys_own_memory():
    batch()
    cupy.cuda.runtime.malloc(torch.cuda.mem_get_info()[0] - 1536 * MIB)
    weights, values = matrices(total=2048 * MIB), batch()
    first = through(weights, values)
    workspace = cupy.cuda.runtime.malloc(384 * MIB)
    assert torch.fft.ifft(torch.fft.fft(first)).real.allclose(first, atol=1e-4)
    assert torch.equal(through(weights, values), first)
    cupy.cuda.runtime.free(workspace)


@case
def memory_comes_home_after_one_oversized_batch():
    millpond.set_limit(LIMIT)
    weights, values = matrices(total=384 * MIB), batch()
    expected = through(weights, values)
    torch.ones(448 * MIB, dtype=torch.uint8, device="cuda")
    assert any(map(on_host, weights))
    deadline = time.monotonic() + 30
    while any(map(on_host, weights)) and time.monotonic() < deadline:
        assert torch.equal(through(weights, values), expected)
    assert not any(map(on_host, weights))


@case
def a_spilled_tensor_is_a_gpu_array_to_every_library_and_process():
    millpond.set_limit(LIMIT)
    weights = matrices()
    far = max(weights, key=on_host)
    expected = far.cpu()
    attributes = cupy.cuda.runtime.pointerGetAttributes(far.data_ptr())
    assert (attributes.type, attributes.device) == (cupy.cuda.runtime.memoryTypeDevice, 0)
    assert (cupy.asarray(far).get() == expected.numpy()).all() and on_host(far)
    with contextlib.closing(torch.multiprocessing.get_context("spawn").Pool(1)) as workers:
        assert workers.apply(last_element, (far,)) == expected[-1, -1]
    for _ in range(40):
        through([weight for weight in weights if weight is not far], batch()[:8])
    assert not on_host(far)


def last_element(tensor):
    return tensor[-1, -1].item()


@case
def the_report_gives_the_roles_of_what_is_on_the_host():
    millpond.set_limit(LIMIT)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(16)))
    with torch.no_grad():
        model(batch())
    text = millpond.report()
    assert "On the host: parameters " in text and "parameters 0 B" not in text
    assert "fetched for products" in text and "Time lost" in text


if __name__ == "__main__":
    millpond.install()
    run_case()
