"""The interface of the package torch_memory_saver, on millpond's tags.

Change `from torch_memory_saver import ...` to `from millpond.memory_saver import ...`. Importing
this calls `millpond.install()`.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import _native
from .memory import pausing
from .memory.controls import trim
from .startup.installation import install

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

_DEFAULT = "default"
_NO_DISK = "millpond keeps paused memory on the host, not on a disk: use enable_cpu_backup=True"


class TorchMemorySaver:
    """A region's memory is discarded by a pause, unless it has `enable_cpu_backup`."""

    def __init__(self) -> None:
        self.retain_cpu_backup = False
        """Whether the host memory of the backups is kept after a resume, for a faster pause."""
        self.hook_mode = "preload"
        """It has no effect, since millpond needs neither kind of hook."""
        self._regions: set[tuple[str, bool]] = set()

    @property
    def enabled(self) -> bool:
        return _native.is_enabled()

    def region(
        self,
        tag: str = _DEFAULT,
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> contextlib.AbstractContextManager[None]:
        if enable_disk_backup:
            raise NotImplementedError(_NO_DISK)
        if cpu_backup_backend not in (None, "pinned", "mmap"):
            raise ValueError(f"cpu_backup_backend is pinned or mmap, not {cpu_backup_backend!r}")
        if cpu_backup_backend and not enable_cpu_backup:
            raise ValueError("cpu_backup_backend needs enable_cpu_backup=True")
        return self._region(tag, bool(enable_cpu_backup))

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = _DEFAULT,
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """As `torch.cuda.graph`, with the graph's memory in a region."""
        region = self.region(tag, enable_cpu_backup, cpu_backup_backend=cpu_backup_backend)
        # The region comes second, since beginning a capture allocates what all graphs share.
        with torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode), region:
            yield

    def disable(self) -> contextlib.AbstractContextManager[None]:
        """Inside a region, a scope whose memory belongs to none."""
        return pausing.tag(None)

    def pause(self, tag: str | None = None) -> None:
        """With no tag, every region."""
        for has_backup in (False, True):
            if tags := self._tags(tag, has_backup):
                pausing.pause(*tags, discard=not has_backup)

    def resume(self, tag: str | None = None) -> None:
        if tags := self._tags(tag, False) + self._tags(tag, True):
            pausing.resume(*tags)
        if not self.retain_cpu_backup:
            trim("pinned")

    def get_cpu_backup(self, x: Any, zero_copy: bool = False) -> Any:
        """A paused tensor's contents, or None if it has no backup. It is always a copy."""
        if not (x.is_cuda and x.is_contiguous()):
            raise ValueError("only a contiguous CUDA tensor has a backup")
        copy = torch.empty(x.shape, dtype=x.dtype, device="cpu")
        has_backup = x.nbytes and _native.read_paused(x.data_ptr(), x.nbytes, copy.data_ptr())
        return copy if has_backup else None

    def set_disk_backup_dir(self, path: str) -> None:
        raise NotImplementedError(_NO_DISK)

    @property
    def memory_margin_bytes(self) -> int:
        return 0

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, size: int) -> None:
        if size:
            warnings.warn(
                "millpond keeps no margin: use millpond.set_limit, or MILLPOND=native=watch, with "
                "which idle memory yields to NCCL and other libraries",
                RuntimeWarning,
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _region(self, tag: str, has_backup: bool) -> Iterator[None]:
        with pausing.tag(_tag_of(tag, has_backup)):
            self._regions.add((tag, has_backup))
            yield

    def _tags(self, tag: str | None, has_backup: bool) -> list[str]:
        return [
            _tag_of(name, backup)
            for name, backup in self._regions.copy()
            if backup == has_backup and (not tag or name == tag)
        ]


def _tag_of(region: str, has_backup: bool) -> str:
    return region if has_backup else f"{region}, no backup"


def configure_subprocess() -> contextlib.AbstractContextManager[None]:
    """Does nothing, since a child needs no preloaded library."""
    return contextlib.nullcontext()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


install()
torch_memory_saver = TorchMemorySaver()
_initial_region = contextlib.ExitStack()
if _is_set("TMS_INIT_ENABLE"):
    _initial_region.enter_context(
        torch_memory_saver.region(enable_cpu_backup=_is_set("TMS_INIT_ENABLE_CPU_BACKUP"))
    )
