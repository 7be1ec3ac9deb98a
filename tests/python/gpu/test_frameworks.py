"""Whole programs, unchanged, under `millpond run`."""

import json
from pathlib import Path

import pytest

from support import command, python

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_every_rank_trains_on_its_own_pool(backend, ranks, tmp_path):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone"]
    job = ["--local-addr=127.0.0.1", PROGRAMS / "distributed.py", backend, tmp_path]
    command("run", *launcher, *job, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    reports = [json.loads(file.read_text()) for file in tmp_path.iterdir()]
    wrappers = ["ddp", "fsdp"] if backend == "nccl" else ["ddp"]
    assert reports == [{"allocator": "millpond", "matched": wrappers}] * ranks


def test_trainer_and_generate_give_the_stock_results(tmp_path):
    pytest.importorskip("transformers")
    job = PROGRAMS / "hugging_face.py", tmp_path
    ours = json.loads(command("run", *job).stdout.splitlines()[-1])
    stock = json.loads(python(*job).stdout.splitlines()[-1])
    assert (ours["allocator"], stock["allocator"]) == ("millpond", "native")
    assert ours["loss"] == pytest.approx(stock["loss"], rel=1e-5)
    assert ours["tokens"] == stock["tokens"]


def test_a_short_soak_finds_every_buffer_intact():
    pytest.importorskip("jax")
    totals = json.loads(python(PROGRAMS / "soak.py", 20).stdout)
    assert totals["wrong"] == 0
    assert totals["dropped"] == totals["made"] > 100
