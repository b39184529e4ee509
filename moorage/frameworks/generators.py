"""The states of the random generators that training and its data loaders draw from."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

States = dict[str, Any]

_PARTS = ("generator", "synchronized_generator", "sampler", "batch_sampler")
# Samplers wrap each other, but never this deep unless in a circle.
_DEEPEST = 6


def host_states(loaders: list[Any]) -> States:
    """Cheap enough to take at every step."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "loaders": {place: found.get_state() for place, found in _generators(loaders)},
    }


def all_states(loaders: list[Any], device: torch.device) -> States:
    states = host_states(loaders)
    if device.type != "cpu":
        states["device"] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_states(states: States, loaders: list[Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    for place, found in _generators(loaders):
        if place in states["loaders"]:
            found.set_state(states["loaders"][place])
    if "device" in states and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states["device"], device)


def _generators(loaders: list[Any]) -> Iterator[tuple[str, torch.Generator]]:
    for index, loader in enumerate(loaders):
        yield from _within(loader, (str(index),))


def _within(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Generator]]:
    if isinstance(value, torch.Generator):
        yield ".".join(path), value
    elif value is not None and len(path) < _DEEPEST:
        for part in _PARTS:
            yield from _within(getattr(value, part, None), (*path, part))
