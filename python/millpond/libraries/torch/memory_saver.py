"""The interface of the package torch_memory_saver, on millpond's tags."""

import contextlib
import enum
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ... import _native
from ...memory import pausing
from ...memory.controls import trim

_DEFAULT = "default"


class _Backup(enum.Enum):
    """Each value ends the tag of a region, so that one pause treats all of a tag alike."""

    NONE = ", no backup"
    HOST = ""
    DISK = ", on disk"


class TorchMemorySaver:
    """A region's memory is discarded by a pause, unless it has a backup."""

    _impl = None
    """Callers reach through it to keep native libraries out of a region, unless it is None."""

    def __init__(self) -> None:
        self.retain_cpu_backup = _is_set("TMS_RETAIN_CPU_BACKUP")
        """Whether the host memory of the backups is kept after a resume, for a faster pause."""
        self.hook_mode = "preload"
        """It has no effect, since millpond needs neither kind of hook."""
        self._regions: set[tuple[str, _Backup]] = set()
        self._folder = os.environ.get("TMS_DISK_BACKUP_DIR")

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
        if enable_cpu_backup and enable_disk_backup:
            raise ValueError("a region has enable_cpu_backup or enable_disk_backup, not both")
        if cpu_backup_backend not in (None, "pinned", "mmap"):
            raise ValueError(f"cpu_backup_backend is pinned or mmap, not {cpu_backup_backend!r}")
        if cpu_backup_backend and not enable_cpu_backup:
            raise ValueError("cpu_backup_backend needs enable_cpu_backup=True")
        if enable_disk_backup:
            return self._region(tag, _Backup.DISK)
        return self._region(tag, _Backup.HOST if enable_cpu_backup else _Backup.NONE)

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
        with torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode), region:
            yield

    @contextlib.contextmanager
    def disable(self) -> Iterator[None]:
        """Inside a region, a scope whose memory belongs to none. Its end gives idle memory back."""
        with pausing.tag(None):
            yield
        torch.cuda.empty_cache()

    def pause(self, tag: str | None = None) -> None:
        """With no tag, every region."""
        if tags := self._tags(tag, _Backup.NONE):
            pausing.pause(*tags, discard=True)
        if tags := self._tags(tag, _Backup.HOST):
            pausing.pause(*tags)
        if tags := self._tags(tag, _Backup.DISK):
            folder = self._folder or tempfile.gettempdir()
            os.makedirs(folder, exist_ok=True)
            pausing.pause(*tags, folder=folder)

    def resume(self, tag: str | None = None) -> None:
        if tags := self._tags(tag, *_Backup):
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
        os.makedirs(path, exist_ok=True)
        self._folder = path

    @property
    def memory_margin_bytes(self) -> int:
        return 0

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, size: int) -> None:
        if size:
            warnings.warn(
                "millpond keeps no margin: its idle memory yields to NCCL and other libraries. To "
                "cap the pool, use millpond.set_limit",
                RuntimeWarning,
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _region(self, tag: str, backup: _Backup) -> Iterator[None]:
        with pausing.tag(tag + backup.value):
            self._regions.add((tag, backup))
            yield

    def _tags(self, tag: str | None, *backups: _Backup) -> list[str]:
        return [
            name + backup.value
            for name, backup in self._regions.copy()
            if backup in backups and (not tag or name == tag)
        ]


def configure_subprocess() -> contextlib.AbstractContextManager[None]:
    """Does nothing, since a child needs no preloaded library."""
    return contextlib.nullcontext()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@functools.cache  # Once is enough.
def enter_initial_region() -> None:
    if _is_set("TMS_INIT_ENABLE"):
        _initial_region.enter_context(
            torch_memory_saver.region(
                enable_cpu_backup=_is_set("TMS_INIT_ENABLE_CPU_BACKUP"),
                enable_disk_backup=_is_set("TMS_INIT_ENABLE_DISK_BACKUP"),
            )
        )


def stand_in_for(package: ModuleType) -> bool:
    """Put this interface behind the real package's names, unless that has regions of its own."""
    theirs = getattr(package, "torch_memory_saver", None)
    if getattr(theirs, "_impl", None) is not None:
        return False
    if theirs is not None:  # The program may have imported this very object already.
        theirs.__class__, theirs.__dict__ = TorchMemorySaver, vars(torch_memory_saver)
    vars(package).update(
        TorchMemorySaver=TorchMemorySaver, configure_subprocess=configure_subprocess
    )
    enter_initial_region()
    return True


torch_memory_saver = TorchMemorySaver()
_initial_region = contextlib.ExitStack()
