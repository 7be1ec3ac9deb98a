"""Distributed jobs on two NCCL ranks that share the card, under `millpond run torchrun`."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import MIB, command, python

PROGRAM = Path(__file__).parent / "programs/two_ranks.py"
TORCHRUN = Path(sys.executable).with_name("torchrun")


def results_of(jobs, folder, pooled=True, **environment):
    """Those of each rank."""
    folder.mkdir(exist_ok=True)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch = [TORCHRUN, *options, "--local-addr=127.0.0.1", PROGRAM, folder, *jobs]
    command("run", *launch, **environment) if pooled else python(*launch)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    assert [rank.pop("allocator") for rank in ranks] == ["millpond" if pooled else "native"] * 2
    return ranks


def results_as_on_stock(jobs, folder):
    with ThreadPoolExecutor() as beside:
        stock = beside.submit(results_of, jobs, folder / "stock", pooled=False)
        ours = results_of(jobs, folder / "ours")
    assert ours == stock.result()
    return ours


@pytest.mark.parametrize(
    "jobs", ["ddp fsdp2 fsdp2_with_offload", "tensor_parallelism pipeline async_save"]
)
def test_training_gives_stocks_losses(jobs, tmp_path):
    for rank in results_as_on_stock(jobs.split(), tmp_path):
        assert list(rank) == jobs.split()
        assert all(rank.values())


def test_a_growing_pinned_loader_does_not_wait_for_a_posted_receive(tmp_path):
    job = "pinned_loader_beside_a_posted_receive"
    assert results_as_on_stock([job], tmp_path) == [{job: [3, 20, 48, 110, 8]}, {job: [True]}]


def test_a_captured_collective_is_right_after_a_pause(tmp_path):
    job = "captured_collective_after_a_pause"
    assert results_of([job], tmp_path) == [{job: [10, 10, True]}] * 2


def test_fsdp2_fits_32_mib_above_the_least_limit_that_expandable_segments_fit(tmp_path):
    search = "least_limit_for_larger_fsdp2"
    python(PROGRAM, tmp_path, search, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    limit = json.loads((tmp_path / "0.json").read_text())[search] + 32 * MIB
    print(f"The limit is {limit // MIB} MiB.")
    for rank in results_of(["larger_fsdp2"], tmp_path / "ours", MILLPOND=f"limit={limit}"):
        assert [math.isfinite(loss) for loss in rank["larger_fsdp2"]] == [True] * 3


@pytest.mark.exclusive
def test_a_new_communicator_starts_on_a_card_full_of_idle_memory(tmp_path):
    job = "new_communicator_on_a_full_card"
    assert results_of([job], tmp_path) == [{job: [True, 4]}] * 2
