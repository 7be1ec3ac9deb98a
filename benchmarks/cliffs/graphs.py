"""CUDA graphs, whose private pools keep their addresses."""

import random
from collections.abc import Iterable

import torch

from .tools import Figures, case, figures

_BATCHES = range(4, 97, 4)


def _capture(batches: Iterable[int]) -> Figures:
    """A server captures one graph for each of 24 batch sizes, all in one pool."""
    x = torch.ones(96 * 256, 1024, device="cuda").half()
    weights = torch.ones(1024, 32000, device="cuda").half()

    def step(batch: int) -> torch.Tensor:
        return (x[: batch * 256] @ weights).softmax(-1).argmax(-1)

    step(4)
    pool, graphs = torch.cuda.graph_pool_handle(), []
    for batch in batches:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            graphs.append((graph, step(batch)))
    return figures()


@case
def rising_graphs() -> Figures:
    return _capture(_BATCHES)


@case
def shuffled_graphs() -> Figures:
    return _capture(random.Random(5).sample(_BATCHES, len(_BATCHES)))


@case
def graph_per_layer() -> Figures:
    """48 graphs with a pool each, and an output of 36 MiB."""
    x, graphs = torch.ones(4608, 4096, device="cuda", dtype=torch.half), []
    x + 1
    for _ in range(48):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, x + 1))
    return figures()
