"""Record four more kinds of job into traces/, with no GPU: record_traces.py [NAME...].

PyTorch runs each on its meta device, which makes the tensors of a real run without their bytes.
So a trace has no scratch memory of kernels, and sizes that depend on data are drawn at random.
"""

import itertools
import lzma
import random
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Recorder(TorchDispatchMode):
    """Notes each storage when an operator first returns it, and when it dies."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = ["op,id,bytes,stream"]
        self._numbers = itertools.count(1)
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        for tensor in _pytree.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage.nbytes() > 0 and storage not in self._known:
                    self._known.add(storage)
                    block = f"{next(self._numbers)},{storage.nbytes()},0"
                    self.rows.append(f"alloc,{block}")
                    weakref.finalize(storage, self.rows.append, f"free,{block}")
        return result


def train(model: nn.Module, losses: Iterable[Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    for loss in losses:
        loss.backward()
        with torch.device("cpu"):  # For its step counts.
            optimizer.step()
        optimizer.zero_grad()


def expert_routing(chooser: random.Random) -> None:
    """Training six layers of eight experts. Each token goes to two, and popularity is skewed."""
    width = 1024

    def expert() -> nn.Module:
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    layers = nn.ModuleList(nn.ModuleList(expert() for _ in range(8)) for _ in range(6))

    def loss() -> Tensor:
        tokens = torch.randn(chooser.randint(6000, 12000), width)
        for experts in layers:
            shares = [chooser.gammavariate(2, 1) for _ in experts]
            inputs = functional.layer_norm(tokens, [width])
            tokens = tokens.clone()
            for module, share in zip(experts, shares, strict=True):
                rows = torch.empty(1 + int(2 * len(tokens) * share / sum(shares)), dtype=torch.long)
                tokens.index_add_(0, rows, module(inputs[rows]) * torch.rand(len(rows), 1))
        return tokens.square().mean()

    train(layers, (loss() for _ in range(20)))


def diffusion(chooser: random.Random) -> None:
    """Sampling with a U-Net and decoding, for requests of varying batch and resolution."""

    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), convolution)

    widths = [4, 320, 640, 1280, 1280]
    down = [block(a, b) for a, b in itertools.pairwise(widths)]
    up = [block(2 * a, b) for a, b in itertools.pairwise(reversed(widths))]
    decoder = [block(a, b) for a, b in itertools.pairwise([4, 512, 256, 128])]

    def noise_in(image: Tensor) -> Tensor:
        skips = []
        for module in down:
            skips.append(module(image))
            image = functional.avg_pool2d(skips[-1], 2)
        pixels = image.flatten(2)
        image = image + (pixels @ (pixels.mT @ pixels).softmax(-1)).view_as(image)
        for module in up:
            image = module(
                torch.cat([functional.interpolate(image, scale_factor=2), skips.pop()], 1)
            )
        return image

    with torch.no_grad():
        for _ in range(24):
            sides = [16 * chooser.randint(4, 8) for _ in range(2)]
            image = torch.randn(chooser.randint(1, 4), 4, *sides)
            for _ in range(10):
                guided, free = noise_in(torch.cat([image, image])).chunk(2)
                image = image - 0.1 * (free + 7.5 * (guided - free))
            for module in decoder:
                image = module(functional.interpolate(image, scale_factor=2))


def checkpointing(chooser: random.Random) -> None:
    """Training a transformer of 24 layers that recomputes each, with varying lengths."""
    layers = nn.ModuleList(
        nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(24)
    )
    head = nn.Linear(1024, 32000)

    def loss() -> Tensor:
        hidden = torch.randn(8, chooser.randint(256, 1536), 1024, requires_grad=True)
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False, preserve_rng_state=False)
        scores = head(hidden).flatten(0, 1)
        return functional.cross_entropy(scores, torch.empty(len(scores), dtype=torch.long))

    train(nn.ModuleList([layers, head]), (loss() for _ in range(12)))


def dataframe_joins(chooser: random.Random) -> None:
    """Filters and sort-merge joins over columns, with the latest six results kept."""

    def table(rows: int) -> list[Tensor]:
        types = chooser.choices([torch.long, torch.double, torch.float, torch.int8], k=5)
        return [torch.empty(rows, dtype=dtype) for dtype in (torch.long, *types)]

    def some_rows_of(columns: list[Tensor], count: int) -> list[Tensor]:
        rows = torch.empty(count, dtype=torch.long)
        return [column[rows] for column in columns]

    def query(facts: list[Tensor]) -> list[Tensor]:
        wanted = (facts[1] > 0) & (facts[2] < 1)
        left = some_rows_of(facts, int(len(wanted) * chooser.uniform(0.02, 0.9)))
        right = table(int(10 ** chooser.uniform(4, 7)))
        matches = torch.searchsorted(right[0].sort().values, left[0])
        count = int(len(matches) * chooser.uniform(0.1, 1.2))
        return some_rows_of(left, count) + some_rows_of(right[1:3], count)

    tables = [table(int(10 ** chooser.uniform(6.5, 7.7))) for _ in range(4)]
    results: list[list[Tensor]] = []
    for _ in range(200):
        results = [*results[-5:], query(chooser.choice(tables))]


JOBS: list[Callable[[random.Random], None]] = [
    expert_routing,
    diffusion,
    checkpointing,
    dataframe_joins,
]

if __name__ == "__main__":
    for job in JOBS:
        if job.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with torch.device("meta"), Recorder() as recorder:
                job(random.Random(0))
            path = Path(__file__).parent / f"traces/{job.__name__}.csv.xz"
            path.write_bytes(lzma.compress("\n".join([*recorder.rows, ""]).encode()))
