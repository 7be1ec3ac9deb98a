"""Other processes: those that check the tensors that they are sent, and short-lived ones."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from .tools import GIB, MIB, Figures, case, figures, filled, host_ms, is_ours, log_uniform, timed

Pairs = list[tuple[torch.Tensor, int]]


def _receive(inbox: Any, outbox: Any) -> None:
    outbox.put(not filled(MIB)[::4096].ne(1).any().item())
    while True:
        outbox.put(not any(x[::4096].ne(value).any() for x, value in inbox.get()))


def _start_worker() -> Callable[[Pairs], None]:
    context = torch.multiprocessing.get_context("fork")
    inbox, outbox = context.Queue(), context.Queue()
    context.Process(target=_receive, args=(inbox, outbox), daemon=True).start()
    outbox.get()

    def send(pairs: Pairs) -> None:
        inbox.put(pairs)
        assert outbox.get()

    return send


def _model() -> Pairs:
    return [(filled(128 * MIB, number), number) for number in range(128)]


@case
def send_a_model() -> Figures:
    """16 GiB of weights go for the first time."""
    send = _start_worker()
    return figures(timed(send, _model()))


@case
def send_a_model_again() -> Figures:
    """The same weights go again after each training step of 2 s."""
    send, model, times = _start_worker(), _model(), []
    send(model)
    for _ in range(2):
        time.sleep(2)
        times.append(timed(send, model))
    return figures(min(times))


@case
def send_batches() -> Figures:
    """Batches of 16 to 512 MiB go one at a time."""
    send, chooser = _start_worker(), random.Random(1)

    def batches() -> None:
        for number in range(60):
            send([(filled(log_uniform(chooser, 16 * MIB, 512 * MIB), number), number)])

    batches()
    return figures(timed(batches) / 60)


@case
def worker_with_a_huge_block() -> Figures:
    """A forked worker starts CUDA, fills 70 GiB and exits."""

    def work() -> None:
        if (worker := os.fork()) == 0:
            filled(70 * GIB)[-1].item()
            os._exit(0)
        assert os.waitpid(worker, 0)[1] == 0

    return figures(host_ms(work))


@case
def short_python_children() -> Figures:
    """Each does nothing, and inherits what turns millpond on."""
    environment = {**os.environ, "MILLPOND": "on" if is_ours() else "off"}

    def children(count: int) -> None:
        for _ in range(count):
            subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)

    children(1)
    return figures(host_ms(children, 5) / 5)
