"""One of two ranks that share a card. usage: two_ranks.py FOLDER JOB...

Each job's result goes into FOLDER/RANK.json. NCCL takes the ranks for two hosts, and connects them
by sockets on the loopback interface. Without a launcher, there is one rank and its collectives do
nothing, so that it can run out of memory and go on.
"""

import contextlib
import datetime
import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401

MIB = 1 << 20
IS_ALONE = "RANK" not in os.environ
RANK = int(os.environ.get("RANK", 0))
FOLDER = Path(sys.argv[1])
DEVICE = torch.device("cuda", 0)
STEPS = 3
WIDTH = 512


def new_model(width=WIDTH, layers=2):
    torch.manual_seed(0)
    shapes = [(width, 4 * width), (4 * width, width)]
    blocks = [
        nn.Sequential(nn.Linear(*shapes[0]), nn.GELU(), nn.Linear(*shapes[1]))
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks)


def batch(step, width=WIDTH, rank=RANK):
    numbers = torch.Generator().manual_seed(2 * step + rank)
    return torch.randn(64, width, generator=numbers).to(DEVICE)


def train(model, width=WIDTH, rank=RANK):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    losses = []
    for step in range(STEPS):
        data = batch(step, width, rank)
        loss = (model(data) - data).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def sharded(model, **options):
    for part in [*model, model]:
        fsdp.fully_shard(part, mesh=MESH, **options)
    return model


def ddp():
    return train(nn.parallel.DistributedDataParallel(new_model().to(DEVICE)))


def fsdp2():
    return train(sharded(new_model()))


def fsdp2_with_offload():
    return train(sharded(new_model(), offload_policy=fsdp.CPUOffloadPolicy()))


def tensor_parallelism():
    model = new_model().to(DEVICE)
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, MESH, plan)
    return train(model, rank=0)


def pipeline():
    part = new_model()[RANK].to(DEVICE)
    stage = pipelining.PipelineStage(part, RANK, 2, DEVICE)
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer, losses = torch.optim.SGD(part.parameters(), lr=0.1), []
    for step in range(STEPS):
        data, of_step = batch(step, rank=0), []
        schedule.step(data) if RANK == 0 else schedule.step(target=data, losses=of_step)
        optimizer.step()
        optimizer.zero_grad()
        losses += [loss.item() for loss in of_step]
    return [*losses, part[0].weight.sum().item()]


def async_save():
    """Training goes on during the save, and gives the same losses again from what was saved."""
    model, place = sharded(new_model()), FOLDER / "checkpoint"
    hosts = dist.new_group(backend="gloo")
    saving = checkpoint.async_save(model.state_dict(), checkpoint_id=place, process_group=hosts)
    during = train(model)
    saving.result()
    checkpoint.load(model.state_dict(), checkpoint_id=place, process_group=hosts)
    assert train(model) == during
    return during


def pinned_loader_beside_a_posted_receive():
    """The sender waits a while for the loader, so one that waits for the receive is no deadlock."""
    message = torch.full((MIB,), 7.0 * RANK, device=DEVICE)
    exchange = dist.irecv if RANK == 0 else dist.isend
    exchange(message, 1 - RANK).wait()  # The first one connects the ranks.
    torch.cuda.synchronize()
    if RANK == 1:
        with contextlib.suppress(RuntimeError):
            STORE.wait(["loaded"], datetime.timedelta(seconds=15))
        had_loaded = STORE.check(["loaded"])
        exchange(message + 1, 0).wait()
        return [had_loaded]
    batches = [torch.full((size * MIB,), size, dtype=torch.uint8) for size in (3, 20, 48, 110)]
    posted = exchange(message, 1)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=True)
    lasts = [int(loaded[-1]) for loaded in loader]
    STORE.set("loaded", "")
    posted.wait()
    return [*lasts, message[-1].item()]


def captured_collective_after_a_pause():
    import millpond

    with millpond.tag("model"):
        total = torch.ones(8 * MIB, device=DEVICE)
        dist.all_reduce(total)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            doubled = total * 2
            dist.all_reduce(doubled)
    graph.replay()
    millpond.pause("model")
    paused = millpond.stats(0).paused_bytes
    millpond.resume("model")
    total += RANK
    graph.replay()
    return [doubled.min().item(), doubled.max().item(), paused >= 64 * MIB]


def larger_fsdp2():
    torch.manual_seed(0)
    with DEVICE:
        model = new_model(1536, 4)
    return train(sharded(model), 1536)


def least_limit_for_larger_fsdp2():
    larger_fsdp2()
    limit = torch.cuda.memory_stats()["requested_bytes.all.peak"] // MIB * MIB
    while True:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
        with contextlib.suppress(torch.OutOfMemoryError):
            larger_fsdp2()
            return limit
        limit += 4 * MIB


def new_communicator_on_a_full_card():
    total, blocks = torch.ones(MIB, device=DEVICE), []
    dist.all_reduce(total)
    torch.cuda.synchronize()
    blocks.append(torch.empty(4096 * MIB, dtype=torch.uint8, device=DEVICE))
    meet("has a share")
    for size in 1024 * MIB, 16 * MIB:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    meet("has filled")
    is_full = torch.cuda.mem_get_info()[0] < 64 * MIB
    meet("has looked")
    blocks.clear()
    dist.all_reduce(total, group=dist.new_group())
    return [is_full, total[-1].item()]


def meet(name):
    STORE.set(f"{RANK} {name}", "")
    STORE.wait([f"{rank} {name}" for rank in range(1 if IS_ALONE else 2)])


os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="0")
torch.cuda.set_device(DEVICE)
torch.cuda.init()
STORE = dist.FileStore(str(FOLDER / "store"), 2)
patience = datetime.timedelta(seconds=90)
backend = "fake" if IS_ALONE else "nccl"
dist.init_process_group(backend, store=STORE, rank=RANK, world_size=2, timeout=patience)
MESH = init_device_mesh(DEVICE.type, (2,))
results = {"allocator": torch.cuda.get_allocator_backend()}
for name in sys.argv[2:]:
    results[name] = globals()[name]()
    print(RANK, name, results[name], flush=True)
    meet(name)
(FOLDER / f"{RANK}.json").write_text(json.dumps(results))
gc.collect()
torch.cuda.synchronize()
dist.destroy_process_group()
