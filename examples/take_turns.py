"""A trainer and a generator that do not fit the pool together, and take turns.

The trainer's weights and optimiser state wait on the host while the generator runs. The generator's
cache is discarded while the trainer does, and its captured graph replays after each resume.
"""

import torch

import millpond

WIDTH, ROUNDS = 8192, 3
millpond.install(limit="1800MiB")

with millpond.tag("trainer"):
    model = torch.nn.Linear(WIDTH, WIDTH, bias=False, device="cuda")  # 1 GiB with Adam's state.
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
millpond.pause("trainer")

with millpond.tag("generator"):
    cache = torch.zeros(1 << 28, device="cuda")  # 1 GiB.
samples = torch.empty(64, WIDTH, device="cuda")
with torch.cuda.graph(generate := torch.cuda.CUDAGraph()), millpond.tag("generator"):
    samples.copy_(cache[: samples.numel()].view_as(samples).sin())

for turn in range(ROUNDS):
    cache.normal_()
    generate.replay()
    millpond.pause("generator", discard=True)
    millpond.resume("trainer")
    with millpond.tag("trainer"):
        loss = (model(samples) - samples).square().mean()
        loss.backward()
        optimizer.step()
        print(f"turn {turn}: loss {loss.item():.4f}")
    millpond.pause("trainer")
    millpond.resume("generator")

stats = millpond.stats()
print(f"live {stats.live_bytes >> 20} MiB, but at most {stats.peak_held_bytes >> 20} MiB held")
