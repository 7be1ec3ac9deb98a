import copy
import gc
import threading

import pytest
import torch

import millpond
from support import MIB, program

cupy = pytest.importorskip("cupy")


def graph_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return millpond.stats().private_bytes


def sentinels():
    return [torch.full((4 * MIB,), 5.0, device="cuda") for _ in range(16)]


def are_intact(tensors):
    return all(tensor.eq(5).all() for tensor in tensors)


def test_a_graph_with_a_forked_stream_owns_its_memory_until_it_dies():
    before, x = graph_bytes(), torch.ones(4 * MIB, device="cuda")
    graph, fork = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        fork.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(fork):
            left = (x + 1) * 2
        right = (x + 2) * 3
        torch.cuda.current_stream().wait_stream(fork)
        total = left + right
    del left, right
    assert graph_bytes() - before >= 3 * 16 * MIB
    others = sentinels()
    for value in range(10):
        x.fill_(value)
        graph.replay()
        assert total.max().item() == 5 * value + 8
    assert are_intact(others)
    del graph, total
    assert graph_bytes() == before


def test_graphs_that_share_a_pool_share_its_memory():
    x, graphs, outputs, sizes = torch.ones(16 * MIB, device="cuda"), [], [], []
    pool = torch.cuda.graph_pool_handle()
    for factor in range(3):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            outputs.append((x * factor).max())
        sizes.append(millpond.stats().private_bytes)
    for graph in graphs:
        graph.replay()
    assert [output.item() for output in outputs] == [0, 1, 2]
    assert sizes[2] - sizes[0] < 16 * MIB


def test_a_failed_capture_gives_its_memory_back():
    program("""
        import millpond; millpond.install()
        import gc, pytest, torch
        x, graph = torch.ones(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError), torch.cuda.graph(graph):
            (x + 1).sum().item()
        del graph
        gc.collect()
        torch.cuda.empty_cache()
        assert millpond.stats().private_bytes == 0
        assert (x + 1).max().item() == 2
    """)


def small_model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)]
    return torch.nn.Sequential(*layers).cuda()


def assert_trains_like(fast, model, reference, steps):
    for _ in range(steps):
        inputs = torch.randn(32, 64, device="cuda")
        losses = []
        for call, module in ((fast, model), (reference, reference)):
            module.zero_grad()
            loss = call(inputs).square().mean()
            loss.backward()
            losses.append(loss.item())
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)


def test_make_graphed_callables():
    model = small_model()
    reference = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(32, 64, device="cuda"),))
    assert_trains_like(graphed, model, reference, steps=3)


def test_reduce_overhead_with_a_graph_break_and_backward():
    model = small_model()

    def broken(inputs):
        hidden = model[1](model[0](inputs))
        torch._dynamo.graph_break()
        return model[2](hidden)

    compiled = torch.compile(broken, mode="reduce-overhead")
    assert_trains_like(compiled, model, copy.deepcopy(model), steps=5)
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert manager.new_graph_id().id >= 4  # Two forward and two backward graphs were recorded.
    torch._dynamo.reset()


@pytest.mark.parametrize("is_kept", [True, False])
def test_other_captures_own_their_temporaries(is_kept):
    stream = cupy.cuda.Stream(non_blocking=True)
    if not is_kept:
        stream = cupy.cuda.Stream.ptds
    x, y = cupy.ones(4 * MIB, "float32"), cupy.zeros(4 * MIB, "float32")

    def body():
        cupy.add((x + 1) * 2, 1, out=y)

    body()
    before = graph_bytes()
    with stream:
        stream.begin_capture()
        body()
        graph = stream.end_capture()
    assert graph_bytes() - before >= 32 * MIB
    others = sentinels()
    for value in range(10):
        x.fill(value)
        torch.cuda.synchronize()
        graph.launch(stream)
        stream.synchronize()
        assert float(y.max()) == 2 * value + 3
    assert are_intact(others)
    del graph
    for _ in range(100):  # The driver reports a graph's death from a thread of its own.
        if graph_bytes() == before:
            break
    assert graph_bytes() == before


def test_a_function_that_runs_once_is_kept_out_of_a_graph():
    ours, ran = millpond.new_stream(0), []
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(ours.handle)):
        with pytest.raises(millpond.DeviceError, match="being captured"):
            ours.enqueue(lambda: ran.append("in the capture"))
        x += 1
    graph.replay()
    graph.replay()
    ours.enqueue(lambda: ran.append("after it"))
    torch.cuda.synchronize()
    assert (ran, x[0].item()) == (["after it"], 2)


def test_an_exchange_draws_the_consumer_into_a_capture():
    x, graph, side = (
        torch.ones(MIB, device="cuda"),
        torch.cuda.CUDAGraph(),
        cupy.cuda.Stream(non_blocking=True),
    )

    def through_cupy():
        with side:
            return torch.from_dlpack(cupy.from_dlpack(x * 2) + 1) * 3

    through_cupy()
    with torch.cuda.graph(graph):
        y = through_cupy()
    others = sentinels()
    x.fill_(2)
    graph.replay()
    assert y.max().item() == 15
    assert are_intact(others)


def test_work_on_other_threads_does_not_ruin_a_capture():
    stop, rounds, errors = threading.Event(), [], []

    def churn(own, other):
        try:
            with torch.cuda.stream(own):
                while not stop.is_set():
                    size = (1 + len(rounds) % 37) * 3 * MIB
                    torch.empty(size, dtype=torch.uint8, device="cuda").record_stream(other)
                    with millpond.use_stream(other):
                        cupy.empty(size, "uint8")
                    rounds.append(1)
        except Exception as error:
            errors.append(error)

    x, streams = torch.ones(MIB, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    x * 2
    thread = threading.Thread(target=churn, args=streams[:2])
    thread.start()
    try:
        for _ in range(10):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=streams[2]):
                enough, y = len(rounds) + 50, x * 2
                while len(rounds) < enough and not errors:
                    stop.wait(0.001)
            graph.replay()
            assert y.max().item() == 2
    finally:
        stop.set()
        thread.join()
        print(f"{len(rounds)} rounds; errors: {errors}")  # A failed capture would hide them.
    assert not errors
