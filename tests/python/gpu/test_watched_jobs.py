"""Leaks, garbage and metrics, under real libraries. benchmarks/watching.py has their costs."""

import os
import re

import pytest
import torch

from support import MIB, PROJECT, command, python
from support.leaks import findings

JOBS = PROJECT / "benchmarks/watched_jobs.py"


@pytest.mark.parametrize("job", ["leaking_lora", "lora"])
def test_a_lora_job_is_named_by_its_line_only_if_it_keeps_its_losses(job):
    pytest.importorskip("peft")
    line = 1 + JOBS.read_text().partition("# The leak's line.")[0].count("\n")
    errors = command("run", "--leaks", JOBS, job).stderr
    named = [found.partition(",")[0] for found in findings(errors)]
    assert named == ([f"train ({JOBS.name}:{line})"] if job == "leaking_lora" else [])
    assert "keep growing" in errors


def test_a_job_that_fails_on_stock_through_its_garbage_finishes():
    assert "OutOfMemoryError" in python(JOBS, "cycles", status=1, MILLPOND="off").stderr
    assert command("run", JOBS, "cycles").stdout == "finished\n"


@pytest.mark.parametrize(
    ("library", "array"),
    [("cupy", "cupy.ones(1000) + step"), ("jax", "jax.numpy.ones(1000) + step")],
)
def test_another_librarys_leak_is_named(library, array):
    pytest.importorskip(library)
    source = f"import {library}; kept = []\nfor step in range(300):\n  kept.append({array})"
    (found,) = findings(command("run", "--leaks", "-c", source).stderr)
    assert re.match(rf"<module> \(<string>:3\).* of {library}", found)


def test_a_leak_of_gradients_is_named_by_the_line_of_its_backward_pass():
    source = """import torch
weight, kept = torch.ones(1000, device="cuda", requires_grad=True), []
for _ in range(100):
    loss = (weight * weight).sum()
    loss.backward()
    kept.append(weight.grad); weight.grad = None
"""
    (found,) = findings(command("run", "--leaks", "-c", source).stderr)
    assert found.startswith("<module> (<string>:5), in a native thread: ")


def test_metrics_have_a_gpus_memory_and_the_pinned():
    pytest.importorskip("prometheus_client")
    held = torch.empty(MIB, device="cuda"), torch.empty(MIB, pin_memory=True)
    text = command("metrics").stdout
    for name, tensor in zip(("live", "pinned"), held, strict=True):
        labels = rf'device="cuda:0",gpu="GPU-[\w-]+",pid="{os.getpid()}"'
        assert (
            float(re.search(rf"millpond_{name}_bytes{{{labels}.*}} (.*)", text)[1]) >= tensor.nbytes
        )
