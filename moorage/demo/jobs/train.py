"""Trains a small network with PyTorch, and can be preempted without losing a step."""

import hashlib

import torch
from torch import nn

import moorage
from moorage.demo.jobs.steps import Steps

FEATURES, WIDTH, BATCH = 32, 256, 128


def main() -> None:
    steps = Steps()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    teacher = torch.randn(FEATURES, 1)
    model = nn.Sequential(
        nn.Linear(FEATURES, WIDTH),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    # Batches and dropout draw on the generator, so it is state too.
    state = {"model": model, "optimizer": optimizer, "rng": torch.default_generator}
    with moorage.Checkpointer() as ckpt:
        for step in steps.paced(ckpt.restore(state)):
            batch = torch.randn(BATCH, FEATURES)
            loss = nn.functional.mse_loss(model(batch), torch.tanh(batch @ teacher))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            steps.log_done(step)
            if steps.is_save_due(step + 1):
                ckpt.save(step + 1, state)
            ckpt.tick(step + 1, state)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    steps.log_result(hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main()
