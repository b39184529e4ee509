"""Runs on each of two ranks: every kind of parallelism, against torch's AdamW under the same."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import moorage
from moorage.offload import OffloadedAdamW, OffloadError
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


def through_dcp(folder, offloaded, wanted):
    first, second = (fully_shard(network()) for _ in range(2))
    train(first, optimizer := offloaded(first.parameters()), range(2))
    with pytest.raises(OffloadError, match="cannot work on offloaded state"):
        dist.all_reduce(local(optimizer.state[first[0].bias]["exp_avg"]))
    dcp.save(dict(enumerate(get_state_dict(first, optimizer))), checkpoint_id=folder)
    optimizer = offloaded(second.parameters())
    dcp.load(state := dict(enumerate(get_state_dict(second, optimizer))), checkpoint_id=folder)
    set_state_dict(second, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    assert_same(train(second, optimizer, range(2, 4)), wanted)


def with_shards_off_the_meshs_device(offloaded):
    """As FSDP2's CPUOffloadPolicy has them. To torch, "cpu:0" is another type than "cpu"."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("other",))
    parameter = torch.nn.Parameter(distribute_tensor(torch.ones(64, 64), mesh, [Shard(0)]))
    parameter.grad = torch.ones_like(parameter)
    parameter.device_mesh._device_type = "cpu:0"
    optimizer = offloaded([parameter], betas=(0.5, 0.5))
    optimizer.step(), optimizer.step()
    assert (optimizer.state[parameter]["exp_avg"]._local_tensor == 0.75).all()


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
    through_dcp(f"{folder}/dcp", offloaded, wanted["fsdp"])
    tell("same", "dcp")
    with_shards_off_the_meshs_device(offloaded)
    tell("same", "cpu-offload")
    dist.destroy_process_group()
