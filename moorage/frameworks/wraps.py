"""Wrap methods of a framework's objects, where it has no hook at the moment that matters."""

import functools
from collections.abc import Callable
from typing import Any

from moorage.errors import CheckpointError


class Wraps:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, object]] = []

    def add(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """On this object alone. `wrapper` gets the original method, then the call's arguments."""
        if not hasattr(owner, name):
            raise CheckpointError(
                f"{type(owner).__name__} has no {name}, which MoorageCallback needs; it is tested "
                "with Lightning 2.6 and transformers 5.27"
            )
        self._made.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def undo(self) -> None:
        while self._made:
            owner, name, earlier = self._made.pop()
            if earlier is None:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)
