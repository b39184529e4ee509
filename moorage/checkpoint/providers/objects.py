"""The built-in providers: models, optimizers, random generators, and Python's common types."""

import argparse
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import random
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from moorage.checkpoint.providers import dtypes


class BuiltIn(NamedTuple):
    name: str
    owns: Callable[[Any], bool]
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], Any]


def is_a(value: object, module: str, kind: str) -> bool:
    """Imports nothing: a program that has such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _in_place(
    name: str,
    owns: Callable[[Any], bool],
    get: Callable[[Any], Any],
    fill: Callable[[Any, Any], object],
) -> BuiltIn:
    def put(target: Any, state: Any) -> Any:
        fill(target, state)
        return target

    return BuiltIn(name, owns, get, put)


def _rebuilding(kind: type, get: Callable[[Any], Any], make: Callable[[Any], Any]) -> BuiltIn:
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    return BuiltIn(name, lambda value: type(value) is kind, get, lambda _, state: make(state))


def _has_state_dict(value: Any) -> bool:
    # A dict whose keys double as attributes may raise KeyError for a missing one.
    holder = type(value) if isinstance(value, dict) else value
    methods = (getattr(holder, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _put_fields(target: Any, state: dict[str, Any]) -> Any:
    if target.__dataclass_params__.frozen:
        target = copy.copy(target)
    for name, value in state.items():
        object.__setattr__(target, name, value)
    return target


def _namespace(kind: type) -> BuiltIn:
    def put(target: Any, state: dict[str, Any]) -> Any:
        target = kind() if target is None else target
        vars(target).clear()
        vars(target).update(state)
        return target

    return _rebuilding(kind, lambda value: dict(vars(value)), dict)._replace(put=put)


RANDOM_GENERATORS = (
    _in_place(
        "random.Random",
        lambda value: value is random or isinstance(value, random.Random),
        lambda value: value.getstate(),
        lambda value, state: value.setstate(state),
    ),
    _in_place(
        "numpy.Generator",
        lambda value: is_a(value, "numpy.random", "Generator"),
        lambda value: value.bit_generator.state,
        lambda value, state: setattr(value.bit_generator, "state", state),
    ),
    _in_place(
        "numpy.BitGenerator",
        lambda value: is_a(value, "numpy.random", "BitGenerator"),
        lambda value: value.state,
        lambda value, state: setattr(value, "state", state),
    ),
    _in_place(
        "numpy.RandomState",
        lambda value: (
            value is sys.modules.get("numpy.random", ...)
            or is_a(value, "numpy.random", "RandomState")
        ),
        lambda value: value.get_state(legacy=False),
        lambda value, state: value.set_state(state),
    ),
    _in_place(
        "torch.Generator",
        lambda value: is_a(value, "torch", "Generator"),
        lambda value: value.get_state(),
        lambda value, state: value.set_state(state),
    ),
)

# These need the job's own object to fill; `load` gives their states.
IN_PLACE_PROVIDERS = (
    _in_place(
        "state_dict",
        _has_state_dict,
        lambda value: value.state_dict(),
        lambda value, state: value.load_state_dict(state),
    ),
    *RANDOM_GENERATORS,
    BuiltIn(
        "dataclass",
        lambda value: dataclasses.is_dataclass(type(value)),
        lambda value: {each.name: getattr(value, each.name) for each in dataclasses.fields(value)},
        _put_fields,
    ),
    BuiltIn(
        "enum",
        lambda value: isinstance(value, enum.Enum),
        lambda value: value.value,
        lambda target, state: type(target)(state),
    ),
)

# Their fields are the job's own, as a dict's entries are.
RECORDS = ("dataclass", "argparse.Namespace", "types.SimpleNamespace")

REBUILDING_PROVIDERS = (
    _namespace(argparse.Namespace),
    _namespace(types.SimpleNamespace),
    _rebuilding(range, lambda v: [v.start, v.stop, v.step], lambda state: range(*state)),
    _rebuilding(slice, lambda v: [v.start, v.stop, v.step], lambda state: slice(*state)),
    _rebuilding(datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    _rebuilding(datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    _rebuilding(
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda state: datetime.timedelta(*state),
    ),
    _rebuilding(decimal.Decimal, str, decimal.Decimal),
    _rebuilding(fractions.Fraction, str, fractions.Fraction),
    _rebuilding(uuid.UUID, str, uuid.UUID),
    BuiltIn(
        "numpy.dtype",
        lambda value: is_a(value, "numpy", "dtype"),
        dtypes.spell_numpy,
        lambda _, state: dtypes.read_numpy(state),
    ),
    BuiltIn(
        "torch.dtype",
        lambda value: is_a(value, "torch", "dtype"),
        str,
        lambda _, state: dtypes.read_torch(state),
    ),
    BuiltIn(
        "torch.device",
        lambda value: is_a(value, "torch", "device"),
        str,
        lambda _, state: dtypes.import_torch().device(state),
    ),
)
