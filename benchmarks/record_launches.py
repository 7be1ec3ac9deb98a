"""Writes which arrays each operator of a job in larger_jobs.py names: record_launches.py JOB...

The job runs on PyTorch's fake tensors, so this needs no GPU. tests/policy/larger.cpp replays the
files. Each line is one of:

    a ARRAY BYTES                 it is allocated
    f ARRAY                       it is freed
    k REREADS ARRAY...            a kernel names them; REREADS is 1 for attention
    p A A_REUSE B B_REUSE RESULT  a matrix product
    s                             a step ends
"""

import itertools
import lzma
import sys
import weakref
from pathlib import Path
from typing import Any

import larger_jobs
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FOLDER = Path(__file__).parent / "launches"
STEPS = 5
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2)}


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._numbers: dict[int, int] = {}
        self._next = itertools.count()

    def _number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._numbers:
            self._numbers[key] = next(self._next)
            self.lines.append(f"a {self._numbers[key]} {max(storage.nbytes(), 1)}")
            weakref.finalize(storage, lambda: self.lines.append(f"f {self._numbers.pop(key)}"))
        return self._numbers[key]

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        tensors = [
            one for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)
        ]
        arrays = dict.fromkeys(map(self._number, tensors))
        if name in PRODUCTS:
            a, b = (args[place] for place in PRODUCTS[name])
            operands = f"{self._number(a)} {b.shape[-1]} {self._number(b)} {a.shape[-2]}"
            self.lines.append(f"p {operands} {self._number(result)}")
        elif arrays and not (
            operator.is_view
            or operator.namespace == "prim"
            or "empty" in name
            or name == "_unsafe_view"
        ):
            self.lines.append(f"k {int('attention' in name)} {' '.join(map(str, arrays))}")
        return result


def record(name: str) -> str:
    with FakeTensorMode(allow_non_fake_inputs=True), Recorder() as recorder:
        step = larger_jobs.JOBS[name].build(None)
        for _ in range(STEPS):
            recorder.lines.append("s")
            step()
        return "\n".join([*recorder.lines, "s\n"])


if __name__ == "__main__":
    larger_jobs.DEVICE = "cpu"
    # `Module.to` swaps fake tensors, which their own mode forbids.
    torch.utils.swap_tensors = lambda old, new: setattr(old, "data", new.data)
    FOLDER.mkdir(exist_ok=True)
    for job in sys.argv[1:]:
        (FOLDER / f"{job}.txt.xz").write_bytes(lzma.compress(record(job).encode()))
