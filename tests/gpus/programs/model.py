"""model.py KIND STEPS [--no-leases]: a real model whose step takes far more memory than it keeps.

Under Slurm it begins once the file `go` exists. It prints a digest of all that it computed.
"""

import contextlib
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import stand_in
import torch
from torch import nn

import moorage
from moorage.gpu import meters

kind, steps, leases = sys.argv[1], int(sys.argv[2]), "--no-leases" not in sys.argv
device = "cuda" if os.environ.get("ON_CUDA") else "cpu"
torch.set_num_threads(1)
torch.manual_seed(0)
torch.use_deterministic_algorithms(True)


def layers(count, make):
    return [part for _ in range(count) for part in (make(), nn.Tanh())]


if kind == "perceptron":
    model, shape = nn.Sequential(*layers(8, lambda: nn.Linear(16, 16))), (750_000, 16)
elif kind == "convolution":
    model, shape = nn.Sequential(*layers(6, lambda: nn.Conv1d(8, 8, 3))), (1300, 8, 1024)
else:
    model, shape = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4)), (270_000, 16)
model.to(device)
# A context takes hundreds of megabytes, beside which a step must be large.
shape = (shape[0] * (8 if device == "cuda" else 1), *shape[1:])
optimizer = torch.optim.AdamW(model.parameters())
digest = hashlib.sha256()


def step():
    batch = torch.rand(shape).to(device)
    if kind == "inference":
        with torch.no_grad():
            digest.update(model(batch).cpu().numpy().tobytes())
        return
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())


if "SLURM_JOB_ID" in os.environ:
    if device == "cpu":
        stand_in.appear()("rss")
    print(f"pid {os.getpid()}", flush=True)
    while not Path("../go").exists():
        time.sleep(0.02)
for _ in range(steps):
    with moorage.gpu.lease() if leases else contextlib.nullcontext():
        step()
    time.sleep(0.1 * (kind == "inference"))
meter = meters.current()
print(json.dumps({"digest": digest.hexdigest(), "peak": meter.peak(), "rest": meter.rest()}))
