"""Runs on each of two ranks: every kind of parallelism, against torch's AdamW under the same."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import moorage
from moorage.offload import OffloadedAdamW
from tests.offload.training import InMemory, assert_same


def network(dtype=torch.float32):
    """Its shards are uneven, and one is empty."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(96, 301), torch.nn.Tanh(), torch.nn.Linear(301, 1)
    return torch.nn.Sequential(*layers).to(dtype)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


class OnShards(InMemory):
    def __init__(self, params):
        self.sharded = list(params)
        super().__init__(local(p.detach()) for p in self.sharded)

    def step(self):
        for shard, parameter in zip(self.params, self.sharded, strict=True):
            shard.grad = local(parameter.grad)
        super().step()


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(10 * step + dist.get_rank())
        model.zero_grad()
        model(torch.randn(8, 96, dtype=next(model.parameters()).dtype)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return [local(p.detach()) for p in model.parameters()]


def main(folder, paths, tell):
    dist.init_process_group("gloo")
    offloaded = functools.partial(OffloadedAdamW, paths=paths, host_cache="32K")
    wrappers = {
        "ddp": lambda: torch.nn.parallel.DistributedDataParallel(network()),
        "fsdp": lambda: fully_shard(network()),
        "fsdp-bf16": lambda: fully_shard(network(torch.bfloat16)),
    }
    wanted = {}
    for name, wrap in wrappers.items():
        model = wrap()
        wanted[name] = train(model, OnShards(model.parameters()), range(4))
        for end in (2, 4):
            model = wrap()
            optimizer = offloaded(model.parameters())
            state = {"model": getattr(model, "module", model), "optimizer": optimizer}
            with moorage.Checkpointer(f"{folder}/{name}") as ckpt:
                found = train(model, optimizer, range(ckpt.restore(state), end))
                if end == 2:
                    ckpt.save(end, state)
                    moments = [whole(optimizer.state[p]["exp_avg"]) for p in model.parameters()]
                    if dist.get_rank() == 0:
                        torch.save(moments, f"{folder}/{name}.pt")
        assert_same(found, wanted[name])
        tell("same", name)
    model = wrappers["ddp"]()
    options = {"paths": paths, "host_cache": "32K"}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), OffloadedAdamW, **options)
    assert_same(train(model, optimizer, range(4)), wanted["ddp"])
    tell("same", "zero")
    dist.destroy_process_group()
