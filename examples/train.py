"""Fits a small network, and survives preemption. Submit it with train.sh."""

import torch

import moorage

STEPS = 200_000

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
# With the generator in the state, a resumed run draws the batches that an unbroken one would.
state = {"model": model, "optimizer": optimizer, "rng": torch.default_generator}

with moorage.Checkpointer(every=60) as ckpt:
    start = ckpt.restore(state)
    print(f"starting at step {start}", flush=True)
    for step in range(start, STEPS):
        x = 6 * torch.rand(256, 1) - 3
        loss = torch.nn.functional.mse_loss(model(x), torch.sin(x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10_000 == 0:
            print(f"step {step}: loss {loss.item():.2e}", flush=True)
        ckpt.tick(step + 1, state)
