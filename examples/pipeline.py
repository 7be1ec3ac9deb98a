"""Micro-batches through a pipeline with one stream per stage: python pipeline.py [DEVICE]."""

import copy
import sys

import torch

import millpond
from millpond.torch import Copy, Wait


def run_pipeline(
    stages: torch.nn.Sequential, streams: list[millpond.Stream], micro_batches: list[torch.Tensor]
) -> list[torch.Tensor]:
    """At each tick, every stage works on a different micro-batch."""
    caller = millpond.current_stream(streams[0].device)
    batches = list(micro_batches)
    for tick in range(len(batches) + len(stages) - 1):
        # Later stages first, so that none waits for work that its predecessor got in this tick.
        for stage in reversed(range(len(stages))):
            if 0 <= (index := tick - stage) < len(batches):
                previous = streams[stage - 1] if stage else caller
                with millpond.use_stream(streams[stage]):
                    arrived = Copy.apply(previous, streams[stage], batches[index])
                    batches[index] = stages[stage](arrived)
    for output in batches:
        millpond.record_stream(output, caller)
    return list(Wait.apply(streams[-1], caller, *batches))


def main(device: str) -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(4)]
    pipelined = torch.nn.Sequential(*layers).to(device, torch.float64)
    sequential = copy.deepcopy(pipelined)
    inputs = torch.randn(512, 256, device=device, dtype=torch.float64)

    sequential(inputs).square().mean().backward()
    streams = [millpond.new_stream(device) for _ in pipelined]
    outputs = run_pipeline(pipelined, streams, list(inputs.chunk(8)))
    torch.cat(outputs).square().mean().backward()

    for ours, theirs in zip(pipelined.parameters(), sequential.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-9, atol=1e-15)
    print(f"On {device}, the pipeline's gradients equal the sequential model's.")


if __name__ == "__main__":
    millpond.install()
    main(sys.argv[1] if len(sys.argv) > 1 else millpond.default_stream().device)
