"""Autograd functions for pipelines that run their stages on several streams.

Both take the previous stream, the next stream and the tensors. One tensor gives one tensor back,
and several give a tuple.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .arrays.record_stream import record_stream
from .base.stream import CPUStream, Stream
from .streams.current import as_stream, current_stream, use_stream
from .streams.operations import wait_stream

__all__ = ["Copy", "Wait"]


class Wait(torch.autograd.Function):  # type: ignore[misc]
    """The next stream waits for the previous one; in the backward pass, the reverse."""

    @staticmethod
    def forward(ctx: Any, prev_stream: object, next_stream: object, *tensors: Any) -> Any:
        ctx.streams = _pair(prev_stream, next_stream)
        wait_stream(*reversed(ctx.streams))
        return _outputs(ctx, [tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        wait_stream(*ctx.streams)
        return None, None, *gradients


class Copy(torch.autograd.Function):  # type: ignore[misc]
    """Move tensors to the next stream and its device, and their gradients back.

    On one device the memory is shared. The tensors are recorded on the streams that use them.
    """

    @staticmethod
    def forward(ctx: Any, prev_stream: object, next_stream: object, *tensors: Any) -> Any:
        source, target = ctx.streams = _pair(prev_stream, next_stream)
        ctx.homes = [tensor.device for tensor in tensors]
        places = [torch.device(target.device)] * len(tensors)
        return _outputs(ctx, _move(tensors, places, source, target))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        target, source = ctx.streams
        return None, None, *_move(gradients, ctx.homes, source, target)


def _pair(prev_stream: object, next_stream: object) -> tuple[Stream, Stream]:
    return as_stream(prev_stream), as_stream(next_stream)


def _outputs(ctx: Any, tensors: list[Any]) -> Any:
    ctx.set_materialize_grads(False)
    needs_gradient = ctx.needs_input_grad[2:]
    ctx.mark_non_differentiable(
        *(tensor for tensor, needed in zip(tensors, needs_gradient, strict=True) if not needed)
    )
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _move(tensors: Sequence[Any], places: list[Any], source: Stream, target: Stream) -> list[Any]:
    moved = [
        None if tensor is None else _move_one(tensor, place, source, target)
        for tensor, place in zip(tensors, places, strict=True)
    ]
    wait_stream(target, source)
    return moved


def _move_one(tensor: Any, place: Any, source: Stream, target: Stream) -> Any:
    # Callers, and autograd, take a function's inputs and outputs to be on the current stream.
    callers = current_stream(place)
    if tensor.device == place:
        moved = tensor if torch.is_grad_enabled() else tensor.detach()  # For double backward.
    else:
        if tensor.is_cuda:
            wait_stream(source, current_stream(tensor.device))
        else:
            wait_stream(CPUStream, source)
        with use_stream(source), use_stream(target):
            moved = tensor.to(place)
            copier = current_stream(place)
        wait_stream(callers, copier)
    for used, stream in ((tensor, source), (moved, target), (moved, callers)):
        if used.device == torch.device(stream.device):
            record_stream(used, stream)
    return moved
