"""What both training programs do for the tests: read options, tell, and fail on cue."""

import hashlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

import moorage
from moorage.offload import OffloadedAdamW

options = json.loads(sys.argv[1])
rank = int(os.environ.get("RANK", "0"))
_saves = []
_steps = []

torch.set_num_threads(1)
if "RENDEZVOUS" in os.environ:
    ranks = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=ranks)
if "kill_after" in options:
    # A periodic save is put off while the last is written, and these tests choose the step.
    moorage.Checkpointer.tick = lambda self, step, state: _saves.append(self.save(step, state))


def tell(word, *words):
    os.write(1, f"\n@{word} {' '.join(map(str, words))}\n".encode())


def digest(*values):
    def plain(value):
        return value.tolist() if isinstance(value, torch.Tensor) else repr(value)

    return hashlib.sha256(json.dumps(values, default=plain, sort_keys=True).encode()).hexdigest()[
        :16
    ]


def noise():
    """From all three global generators."""
    return random.random() + np.random.rand() + torch.rand(()).item()


def adamw(parameters, **terms):
    if options.get("offload"):
        return OffloadedAdamW(parameters, paths=["offloaded"], host_cache="16K", **terms)
    return torch.optim.AdamW(parameters, **terms)


def tell_kinds(optimizer):
    kinds = {type(each).__name__ for state in optimizer.state.values() for each in state.values()}
    tell("kinds", *sorted(kinds))


def callbacks(kind):
    if not options.get("moorage", True):
        return []
    return [kind(options.get("folder", "ckpt"), every=options.get("every", float("inf")), keep=9)]


def at_batch(step, *values):
    """Call in each batch's forward pass, with the number of optimizer steps that are done."""
    tell("step", step, "rank", rank, digest(*values))
    is_new = step not in _steps
    if is_new:
        _steps.append(step)
    if len(_saves) > options.get("kill_after", sys.maxsize):
        _saves[-1].wait("durable")
        if dist.is_initialized():
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    if step == options.get("raise_at"):
        raise ZeroDivisionError("on cue")
    if step == options.get("pause_at") and is_new:
        tell("paused", step)
        while not os.path.exists("go"):
            time.sleep(0.02)
