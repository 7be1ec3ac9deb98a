"""Pinned buffers. Here `held_mib` is the peak of pinned host memory."""

import time

import torch
from torch.utils.data import DataLoader, Dataset

from .tools import GIB, KIB, MIB, Figures, case, figures, filled, host_ms, keep_busy


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def _peak() -> int:
    torch.cuda.init()
    return int(torch.cuda.host_memory_stats()["allocated_bytes.peak"])


@case
def larger_batches_beside_a_long_kernel() -> Figures:
    """Eight batches, each a fifth larger than the last, while another stream has 0.1 s of work."""
    background, total = torch.cuda.Stream(), 0.0
    _pinned(34 * MIB)
    keep_busy(1e-4)
    for step in range(1, 9):
        with torch.cuda.stream(background):
            keep_busy(0.1)
        total += host_ms(_pinned, int(34 * MIB * 1.2**step))
        torch.cuda.synchronize()
    return figures(total, _peak())


def _checkpoints_between(batch_size: int) -> Figures:
    batches = []
    for _ in range(3):
        _pinned(GIB - 4 * MIB)
        for _ in range(3):
            batches[:] = [_pinned(batch_size)]
    return figures(None, _peak())


@case
def checkpoints_between_batches() -> Figures:
    """Each checkpoint is staged in nearly 1 GiB, and a loader always has a batch of 8 MiB."""
    return _checkpoints_between(8 * MIB)


@case
def checkpoints_between_large_batches() -> Figures:
    """The batches are large enough to be cut from the idle staging memory."""
    return _checkpoints_between(300 * MIB)


class _Images(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(128, 3, 224, 224)


@case
def validation_in_mid_epoch() -> Figures:
    """A loader has eight pinned batches ready when a second one forks its four workers."""

    def loader(items: Dataset[torch.Tensor] | range) -> DataLoader[torch.Tensor]:
        return DataLoader(
            items, batch_size=None, num_workers=4, pin_memory=True, multiprocessing_context="fork"
        )

    filled(KIB)
    batches = iter(loader(_Images()))
    next(batches).cuda()
    time.sleep(1)
    return figures(host_ms(list, loader(range(16))), _peak())
