import pytest
import torch

import millpond
from millpond import CPUStream
from millpond.torch import Copy, Wait
from support import PROJECT, python


@pytest.mark.parametrize("function", [Wait, Copy])
def test_one_tensor_or_many_pass_through_with_their_gradients(device, function):
    streams = millpond.new_stream(device), millpond.new_stream(device)
    weights, unused = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    labels = torch.arange(3, device=device)
    alone = function.apply(*streams, weights * 1)
    together, same_labels, _ = function.apply(*streams, weights * 1, labels, unused)
    assert not same_labels.requires_grad
    (alone.mul_(2) + together * same_labels).sum().backward()
    assert (weights.grad.tolist(), unused.grad) == ([2, 3, 4], None)


@pytest.mark.parametrize("function", [Wait, Copy])
def test_the_wait_is_reversed_in_the_backward_pass(function):
    first, second, order = millpond.new_stream("cpu"), millpond.new_stream("cpu"), []

    def note(stream, name, seconds=0):
        millpond.sleep(seconds, stream)
        stream.enqueue(lambda: order.append(name))

    note(first, "forward 1", 0.1)
    output = function.apply(first, second, torch.ones(1, requires_grad=True))
    note(second, "forward 2")
    note(second, "backward 2", 0.1)
    output.backward()
    note(first, "backward 1")
    first.synchronize()
    assert order == ["forward 1", "forward 2", "backward 2", "backward 1"]


@pytest.mark.gpu
def test_copy_moves_tensors_and_gradients_between_host_and_gpu():
    stream = millpond.new_stream("cuda")
    weights = torch.arange(4.0, requires_grad=True)
    on_gpu = Copy.apply(CPUStream, stream, weights)
    with millpond.use_stream(stream):
        millpond.sleep(0.1)
        squares = on_gpu.square()
    back = Copy.apply(stream, CPUStream, squares)
    back.sum().backward()
    assert on_gpu.is_cuda
    assert (back.tolist(), weights.grad.tolist()) == ([0, 1, 4, 9], [0, 2, 4, 6])


@pytest.mark.gpu
def test_copy_records_the_next_stream():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # The first round loads the kernels.
        with torch.cuda.stream(first):
            moved = Copy.apply(first, second, torch.ones(1 << 20, device="cuda"))
        with torch.cuda.stream(second):
            millpond.sleep(0.2)
            total = moved.sum()
        del moved
        with torch.cuda.stream(first):
            torch.full((1 << 20,), 7.0, device="cuda")
        torch.cuda.synchronize()
        assert total.item() == 1 << 20


def test_the_example_matches_the_sequential_model(device):
    assert "gradients equal" in python(PROJECT / "examples/pipeline.py", device).stdout
