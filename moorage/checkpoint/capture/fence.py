"""The fence: no optimizer updates anything while a capture is still reading it.

It is a hook on every torch optimizer's step, so it also holds one that is not in the state. The
same hook learns which optimizers there are, and which parameters change between their steps.
"""

import functools
import itertools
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
    has_stepped: bool = False
    # A step that was recorded in a CUDA graph is replayed without its hooks.
    is_graphed: bool = False
    # The ids of the parameters that have had a gradient at some step.
    updated: set[int] = field(default_factory=set)
    # By parameter id: its version when the last step ended.
    versions: dict[int, int] = field(default_factory=dict)
    # The parameters that nothing wrote to between the last two steps. None before there were two.
    still: set[int] | None = None


habits: weakref.WeakKeyDictionary[Any, Habits] = weakref.WeakKeyDictionary()
# With each, what takes its hooks away.
_readers: dict[Reader, list[Callable[[], object]]] = {}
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


class _HoldLoading:
    def __call__(self, *_: object) -> None:
        hold()

    def __reduce__(self) -> tuple[Any, ...]:
        # A module that is pickled or copied meanwhile gets a hook that needs no Moorage.
        return getattr, ("", "format")


def raise_for(reader: Reader, modules: Iterable[Any], audit: Callable[[], None] | None) -> None:
    """Hold updates, and these modules' `load_state_dict`, until the reader has passed."""
    # Put straight into the tables: registering would cost the job more than the rest of the save.
    tables, key = [module._load_state_dict_pre_hooks for module in modules], -id(reader)
    hook = _HoldLoading()
    for table in tables:
        table[key] = hook
    _readers[reader] = [lambda: [table.pop(key, None) for table in tables]]
    if audit:
        _readers[reader].append(_audit_forwards(audit))


def _audit_forwards(audit: Callable[[], None]) -> Callable[[], object]:
    """A write may be undone before the fence, as when an average is swapped in to validate."""
    calls, torch = itertools.count(1), sys.modules["torch"]

    def now_and_then(*_: object) -> None:
        if next(calls).bit_count() == 1:
            audit()

    hook = torch._disable_dynamo(now_and_then)
    remove: Callable[[], object] = torch.nn.modules.module.register_module_forward_pre_hook(
        hook
    ).remove
    return remove


def lower_for(reader: Reader) -> None:
    for remove in _readers.pop(reader, ()):
        remove()


def hold(*_: object) -> None:
    for reader in list(_readers):
        reader.pass_fence()


def _parameters(optimizer: Any) -> Iterable[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _prepare_for_update(optimizer: Any, seen: Habits) -> None:
    hold()
    for reader in list(_readers):
        lower_for(reader)
    seen.updated.update(id(p) for p in _parameters(optimizer) if p.grad is not None)
    if before := seen.versions:
        seen.still = {id(p) for p in _parameters(optimizer) if before.get(id(p)) == p._version}


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    seen = habits.setdefault(optimizer, Habits())
    seen.is_stepping = seen.has_stepped = True
    cuda = sys.modules["torch"].cuda
    seen.is_graphed |= cuda.is_initialized() and cuda.is_current_stream_capturing()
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
    note_versions(optimizer, seen)


def note_versions(optimizer: Any, seen: Habits) -> None:
    seen.versions = {id(parameter): parameter._version for parameter in _parameters(optimizer)}


# A forked child has no capture thread, and would wait for ever.
os.register_at_fork(after_in_child=_readers.clear)
