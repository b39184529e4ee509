"""Trains under torchrun, fed by DataLoader workers, until a file named `stop` appears beside it.

The save that answers a notice takes as many seconds as the second argument says.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import moorage

LOADERS = 2
rendezvous, save_s = sys.argv[1], float(sys.argv[2])
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)


def say(text):
    os.write(1, f"rank {rank} {text}\n".encode())


class Samples(Dataset):
    def __getitem__(self, index):
        return torch.full((4,), float(index % 7 + rank)), os.getpid()


def loaders():
    """Who serves the batches beyond those that were fetched ahead."""
    return sorted({pid for _, pid in itertools.islice(batches, 4 * LOADERS, 5 * LOADERS)})


class Slow:
    done = False

    def state_dict(self):
        if ckpt.notice and not self.done:
            self.done = True
            say(f"begins a slow save with loaders {loaders()}")
            time.sleep(save_s)
            say(f"ends a slow save with loaders {loaders()}")
        return {}

    def load_state_dict(self, state):
        pass


def told_to_stop():
    stop = torch.tensor(int(Path("stop").exists()))
    dist.all_reduce(stop)
    return bool(stop)


model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "slow": Slow()}
with moorage.Checkpointer(every=float("inf")) as ckpt:
    step = ckpt.restore(state)
    say(f"pid {os.getpid()} starts at {step}")
    samples = range(step, 10**9)
    batches = iter(DataLoader(Samples(), batch_size=None, sampler=samples, num_workers=LOADERS))
    while not told_to_stop():
        optimizer.zero_grad()
        model(next(batches)[0]).square().sum().backward()
        optimizer.step()
        step += 1
        say(f"step {step}")
        ckpt.tick(step, state)
        time.sleep(0.1)
assert all(moments["step"] == step for moments in optimizer.state.values())
dist.destroy_process_group()
