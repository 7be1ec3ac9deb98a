"""Train under DDP and FSDP, and compare with one process that sees every rank's data."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

backend, reports = sys.argv[1:]
torch.cuda.set_device(0)
dist.init_process_group(backend)


def trained(wrap, share):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        batch = share(torch.randn(256, 512, device="cuda"))
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(torch.ones(1, 512, device="cuda")).detach()


wrappers = {"ddp": torch.nn.parallel.DistributedDataParallel}
if backend == "nccl":
    wrappers["fsdp"] = fully_shard
expected = trained(lambda model: model, lambda batch: batch)
for wrapper in wrappers.values():
    found = trained(wrapper, lambda batch: batch.chunk(dist.get_world_size())[dist.get_rank()])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

report = {"allocator": torch.cuda.get_allocator_backend(), "matched": list(wrappers)}
Path(reports, str(dist.get_rank())).write_text(json.dumps(report))
dist.destroy_process_group()
