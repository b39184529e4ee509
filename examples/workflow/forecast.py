"""An ensemble forecast with the Lorenz-96 model, in three stages.

    forecast.py prepare MEMBERS OUT.npy
    forecast.py member NUMBER INITIAL.npy OUT.npy
    forecast.py reduce OUT.json MEMBER.npy...

The model is chaotic, so a member that resumed one bit off would end somewhere else altogether.
"""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np

import moorage

SITES, FORCING, STEP = 40, 8.0, 0.005
STEPS = int(os.environ.get("FORECAST_STEPS", "500000"))


def tendency(x):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + FORCING


def advance(x):
    """The midpoint method, in place: a checkpoint is restored into this very array."""
    x += STEP * tendency(x + STEP / 2 * tendency(x))


def publish(path, content):
    """A job can be killed at any moment, so an output gets its name only when it is whole."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)
    print(f"wrote {path}", flush=True)


def as_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def prepare(members, out):
    rng = np.random.default_rng(0)
    x = FORCING + rng.normal(size=SITES)
    for _ in range(2000):
        advance(x)
    publish(out, as_npy(x + 1e-3 * rng.normal(size=(int(members), SITES))))


def member(number, initial, out):
    state = {"x": np.load(initial)[int(number)]}
    with moorage.Checkpointer(every=60) as ckpt:
        start = ckpt.restore(state)
        print(f"member {number} starts at step {start}", flush=True)
        for step in range(start, STEPS):
            advance(state["x"])
            ckpt.tick(step + 1, state)
        # Inside the block: leaving it says that the job has finished, and need not be requeued.
        publish(out, as_npy(state["x"]))


def reduce(out, *members):
    ends = np.array([np.load(path) for path in members])
    summary = {"members": len(ends), "mean": ends.mean(), "spread": ends.std(axis=0).mean()}
    publish(out, json.dumps(summary).encode() + b"\n")


if __name__ == "__main__":
    stages = {"prepare": prepare, "member": member, "reduce": reduce}
    if len(sys.argv) < 4 or sys.argv[1] not in stages:
        sys.exit(__doc__)
    stage, *arguments = sys.argv[1:]
    out = arguments[0 if stage == "reduce" else -1]
    # A job that is preempted between its last write and its exit runs again.
    if os.environ.get("SLURM_RESTART_COUNT") and os.path.exists(out):
        print(f"kept {out}")
    else:
        stages[stage](*arguments)
