"""A CuPy loader process feeds a PyTorch trainer. No batch is copied, and no host waits."""

import multiprocessing
from typing import Any

import millpond

FEATURES = 64


def load(batches: Any) -> None:
    import cupy

    millpond.install()
    weights = cupy.linspace(-1, 1, FEATURES, dtype="float32")
    for _ in range(200):
        inputs = cupy.random.standard_normal((4096, FEATURES), dtype="float32")
        batches.put((millpond.share(inputs), millpond.share(inputs @ weights)))
    batches.put(None)
    batches.join()  # A handle can be opened only while its sender lives.


def train() -> None:
    import torch

    millpond.install()
    spawn = multiprocessing.get_context("spawn")
    batches = spawn.JoinableQueue(maxsize=4)
    loader = spawn.Process(target=load, args=(batches,))
    loader.start()

    model = torch.nn.Linear(FEATURES, 1, bias=False, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for handles in iter(batches.get, None):
        inputs, targets = (millpond.convert(handle.open(), "torch") for handle in handles)
        torch.nn.functional.mse_loss(model(inputs).squeeze(1), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        batches.task_done()
    learned = model.weight.detach().squeeze(0).cpu()
    batches.task_done()
    loader.join()

    torch.testing.assert_close(learned, torch.linspace(-1, 1, FEATURES), atol=1e-3, rtol=0)
    print("The trainer has learned the loader's weights.")


if __name__ == "__main__":
    train()
