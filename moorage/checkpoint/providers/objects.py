"""Objects that hand out their state and take it back: models, optimizers, random generators."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from moorage.checkpoint.providers import is_torch


class ObjectProvider(NamedTuple):
    name: str
    owns: Callable[[Any], bool]
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]


def _has_state_dict(value: Any) -> bool:
    # A dict whose keys double as attributes may raise KeyError for a missing one.
    holder = type(value) if isinstance(value, dict) else value
    methods = (getattr(holder, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _is_numpy(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy.random"), kind, ()))


OBJECT_PROVIDERS = (
    ObjectProvider(
        "state_dict",
        _has_state_dict,
        lambda value: value.state_dict(),
        lambda value, state: value.load_state_dict(state),
    ),
    ObjectProvider(
        "random.Random",
        lambda value: value is random or isinstance(value, random.Random),
        lambda value: value.getstate(),
        lambda value, state: value.setstate(state),
    ),
    ObjectProvider(
        "numpy.Generator",
        lambda value: _is_numpy(value, "Generator"),
        lambda value: value.bit_generator.state,
        lambda value, state: setattr(value.bit_generator, "state", state),
    ),
    ObjectProvider(
        "numpy.BitGenerator",
        lambda value: _is_numpy(value, "BitGenerator"),
        lambda value: value.state,
        lambda value, state: setattr(value, "state", state),
    ),
    ObjectProvider(
        "numpy.RandomState",
        lambda value: (
            value is sys.modules.get("numpy.random", ...) or _is_numpy(value, "RandomState")
        ),
        lambda value: value.get_state(legacy=False),
        lambda value, state: value.set_state(state),
    ),
    ObjectProvider(
        "torch.Generator",
        lambda value: is_torch(value, "Generator"),
        lambda value: value.get_state(),
        lambda value, state: value.set_state(state),
    ),
)


def object_provider_for(value: object) -> ObjectProvider | None:
    return next((provider for provider in OBJECT_PROVIDERS if provider.owns(value)), None)
