"""What packages without an adapter need in order to work beside the pool."""

import os
import sys
import warnings

from ..base import import_hook
from ..interop import registry

_GRAPH_REGISTRATION = "NCCL_GRAPH_REGISTER"
_MEMORY_SAVER = "torch_memory_saver"


def turn_off_nccl_graph_registration() -> None:
    """NCCL takes a captured collective's buffer for one physical piece that never moves."""
    own_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    if not any(map(_sets_graph_registration, (own_file, "/etc/nccl.conf"))):
        os.environ.setdefault(_GRAPH_REGISTRATION, "0")


def _sets_graph_registration(path: str) -> bool:
    try:
        with open(path, errors="replace") as settings:
            return any(line.startswith(f"{_GRAPH_REGISTRATION}=") for line in settings)
    except OSError:
        return False


def serve_memory_saver() -> None:
    """The package torch_memory_saver pauses what PyTorch has from cudaMalloc, which is nothing."""
    import_hook.after_import(_MEMORY_SAVER, _replace_memory_saver)


def _replace_memory_saver() -> None:
    if not registry.is_installed("torch"):
        return
    from ..libraries.torch import memory_saver

    if not memory_saver.stand_in_for(sys.modules[_MEMORY_SAVER]):
        warnings.warn(
            "torch_memory_saver was in use before millpond, so its pause frees none of the tensors "
            "that are made from now on: call millpond.install() first, or use `millpond run`",
            RuntimeWarning,
            stacklevel=2,
        )
