"""Starting after PyTorch has used the GPU. The shim leaves the old tensors to their allocator."""

import sys

import torch

from ... import _native
from ...base.sizes import in_units
from ...errors import InstallError
from ...interop.late_start import LateStart
from ...interop.versions import Unsupported

START_EARLIER = (
    "Call millpond.install() before the first CUDA call, or start the program with `millpond run`"
)


def prepare() -> LateStart:
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Unsupported(f"PyTorch has started with its {backend} backend. {START_EARLIER}")
    gpus = [
        gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)
    ]
    if gpus and torch.cuda.is_current_stream_capturing():
        raise InstallError("PyTorch is capturing a graph: call millpond.install() after that")
    if _has_graph_trees():
        raise InstallError(
            "torch.compile has captured graphs that only PyTorch's own allocator can carry on. "
            "Call torch.compiler.reset(), and then millpond.install() again"
        )
    notice = (
        f"PyTorch's {in_units(sum(map(torch.cuda.memory_allocated, gpus)))} of tensors, and its "
        "graphs and MemPools so far, stay with its own allocator. Out-of-memory observers and "
        "memory history must be set up again."
    )
    return LateStart(notice, gpus)


def _has_graph_trees() -> bool:
    """They swap the deleters of their tensors, and insist on the current allocator's."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = _native.instances_of(trees.TreeManagerContainer) if trees else []
    return any(one.tree_manager and one.tree_manager.roots is not None for one in containers)


def catch_up(gpus: list[int]) -> None:
    """Tell the pool what the wrappers would have seen."""
    if torch.cuda.current_device() in gpus:
        torch.cuda.set_stream(torch.cuda.current_stream())
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        _native.all_streams_may_stall()
    torch.cuda.empty_cache()
