"""The fence: no optimizer updates anything while a capture is still reading it.

It is a hook on every torch optimizer's step, so it also holds one that is not in the state. The
same hook learns which optimizers there are, and which parameters change between their steps.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol


class Reader(Protocol):
    def pass_fence(self) -> None:
        """Return once it needs the job's memory no more."""


@dataclass
class Habits:
    """What one optimizer's steps have shown."""

    is_stepping: bool = False
    # By parameter id: its version when the last step ended.
    versions: dict[int, int] = field(default_factory=dict)
    # The parameters that nothing wrote to between the last two steps. None before there were two.
    still: set[int] | None = None


habits: weakref.WeakKeyDictionary[Any, Habits] = weakref.WeakKeyDictionary()
_readers: dict[Reader, list[Any]] = {}
_watchers: set[object] = set()
_hooks: list[Any] = []
_lock = threading.RLock()


def watch(watcher: object) -> None:
    """Keep the hooks in place for `watcher`, from when the job has imported torch."""
    if (_hooks and watcher in _watchers) or not (
        optimizers := sys.modules.get("torch.optim.optimizer")
    ):
        return
    with _lock:
        _watchers.add(watcher)
        if not _hooks:
            # A compiled step must call these each time, and not trace them once.
            as_written = sys.modules["torch"]._disable_dynamo
            _hooks.append(optimizers.register_optimizer_step_pre_hook(as_written(_before_step)))
            _hooks.append(optimizers.register_optimizer_step_post_hook(as_written(_after_step)))


def unwatch(watcher: object) -> None:
    with _lock:
        _watchers.discard(watcher)
        if not _watchers:
            while _hooks:
                _hooks.pop().remove()
            habits.clear()


def raise_for(reader: Reader, modules: Iterable[Any]) -> None:
    """Hold updates, and these modules' `load_state_dict`, until the reader has passed."""
    _readers[reader] = [module._register_load_state_dict_pre_hook(hold) for module in modules]


def lower_for(reader: Reader) -> None:
    for hook in _readers.pop(reader, ()):
        hook.remove()


def hold(*_: object) -> None:
    for reader in list(_readers):
        reader.pass_fence()


def _parameters(optimizer: Any) -> Iterable[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _prepare_for_update(optimizer: Any, seen: Habits) -> None:
    hold()
    for reader in list(_readers):
        lower_for(reader)
    if before := seen.versions:
        seen.still = {id(p) for p in _parameters(optimizer) if before.get(id(p)) == p._version}


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    seen = habits.setdefault(optimizer, Habits())
    seen.is_stepping = True
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # Lightning runs forward and backward inside the step. Torch's own optimizers call the closure
    # before they write, so the copy can go on meanwhile.
    home = type(optimizer).step.__module__
    if not closure or not home.startswith("torch.optim.") or home.endswith("lbfgs"):
        _prepare_for_update(optimizer, seen)
        return None
    fenced = functools.partial(_call_then_fence, closure, optimizer, seen)
    return (
        ((args[0], fenced, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": fenced})
    )


def _call_then_fence(closure: Callable[[], Any], optimizer: Any, seen: Habits) -> Any:
    loss = closure()
    _prepare_for_update(optimizer, seen)
    return loss


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    seen = habits.setdefault(optimizer, Habits())
    seen.is_stepping = False
    seen.versions = {id(parameter): parameter._version for parameter in _parameters(optimizer)}


# A forked child has no capture thread, and would wait for ever.
os.register_at_fork(after_in_child=_readers.clear)
