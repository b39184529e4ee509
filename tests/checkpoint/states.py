"""Saving and comparing states, bit for bit."""

import struct
import sys
from collections import deque

import numpy as np

import moorage


def save(folder, step, state, **options):
    with moorage.Checkpointer(folder, **options) as ckpt:
        ckpt.save(step, state)


def restore(folder, state):
    with moorage.Checkpointer(folder) as ckpt:
        return ckpt.restore(state)


def filled(value, size=1000):
    return {"x": np.full(size, float(value))}


def restored_step(folder, size=1000):
    """The step that a new job resumes from, having checked that its data is that step's."""
    state = filled(0, size)
    step = restore(folder, state)
    assert (state["x"] == step).all()
    return step


def bits(value):
    """Equal exactly when two values have the same types and the same bits."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        return "tensor", value.dtype, value.shape, bytes(dense.flatten().view(torch.uint8).numpy())
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.names:  # The padding between fields is no part of the value.
            return type(value), value.dtype, [bits(value[name]) for name in value.dtype.names]
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [bits(item) for item in value]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value
