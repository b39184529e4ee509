"""Plan how a checkpoint goes back into a live state. Planning changes nothing.

The job's own containers and arrays are filled in place. What an object shows of its state is only
a template: the object gets new containers, and decides for itself what to do with them.
"""

import enum
import functools
from collections import deque
from typing import Any

from moorage.checkpoint import providers
from moorage.checkpoint.optimizers import OptimizerTemplate
from moorage.checkpoint.providers.contract import Block, Provider, keeps_own_bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.objects import RECORDS, is_a
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, is_json
from moorage.checkpoint.rebuild import ARRAYS, Rebuilder, Step, holds, kind_of, mapping_of
from moorage.checkpoint.resize import GENERATORS, differs, is_of_some_ranks, merged_tree
from moorage.checkpoint.snapshot import Path, show
from moorage.checkpoint.source import Source
from moorage.checkpoint.targets import StateOf, Targets, same_object
from moorage.units import format_count

_ABSENT = object()
# The buffers that can be told by name, in a state_dict that is seen without its module.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _provider_for(value: object) -> Provider | None:
    """In the order of a save."""
    if value is _ABSENT or type(value) is dict or is_json(value):
        return None
    if provider := providers.users_provider_for(value):
        return provider
    return None if providers.is_array(value) else providers.built_in_provider_for(value)


def _is_immutable(value: object) -> bool:
    return type(value).__hash__ not in (None, object.__hash__)


def _is_live(value: object) -> bool:
    """Whether it holds something that the job expects to have filled, and not replaced."""
    if provider := _provider_for(value):
        if provider.name in RECORDS:
            return _is_live(provider.get(value))
        is_filled = providers.needs_target(provider.name) or not _is_immutable(value)
        return is_filled and not isinstance(value, enum.Enum | slice)
    if isinstance(value, dict):
        return any(map(_is_live, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_is_live, value))
    return providers.is_array(value)


def _is_plain(node: Any) -> bool:
    return not holds(node, lambda each: "array" in each or "state" in each or differs(each))


class Refill(Rebuilder):
    """Plan, then `prepare`, then `fill`. Only `fill` changes the state."""

    verb = "restore"

    def __init__(self, source: Source, state: object, rank: int, ranks: int) -> None:
        is_resized = source.catalog.ranks != ranks
        super().__init__(source, 0 if is_resized else rank)
        self._sizes = f"{format_count(source.catalog.ranks, 'rank')} saved it and {ranks} restore"
        self._targets = Targets(self, ranks)
        # Makes a tensor on disk, for offloaded state whose optimizer does not exist yet.
        self._make_room = getattr(state, "__moorage_room__", None)
        self._reader = Rebuilder(source, self.rank, at_once=True)
        # Holds each target too, so that no id is seen twice by chance.
        self._claims: dict[int, tuple[Any, Path, Any]] = {}
        self._early: list[Step] = []
        self._unseeded: list[Path] = []
        self._skipped: list[Path] = []
        tree = self.guarded((), merged_tree, source) if is_resized else source.catalog.tree(rank)
        self._root = self._plan(state, tree, (), lent=False)
        self._targets.decide_the_rest()

    def prepare(self) -> None:
        self.source.transfer.verify()
        for step in self._early:
            step()

    def fill(self) -> None:
        self.source.transfer.fill()
        self._root()

    def close(self) -> None:
        """The plan refers to itself, and would keep arrays alive until the next collection."""
        vars(self).clear()

    def remarks(self) -> list[str]:
        left = {
            "random generators are left as the job seeded them": self._unseeded,
            "what differed between ranks and is not in the state is skipped": self._skipped,
        }
        return [
            f"{self._sizes}, so {what}: {', '.join(map(show, paths[:5]))}"
            + ", ..." * (len(paths) > 5)
            for what, paths in left.items()
            if paths
        ]

    def _plan(self, target: Any, node: Any, path: Path, *, lent: bool) -> Step:
        """`lent`: the target is part of what an object showed of its state."""
        step: Step = self.guarded(path, self._plan_node, target, node, path, lent)
        return step

    def _plan_node(self, target: Any, node: Any, path: Path, lent: bool) -> Step:
        kind = kind_of(node)
        # A state may have many thousands of these.
        if kind in ARRAYS and not lent and (block := providers.familiar_block_for(target)):
            return self._targets.fill(target, block, node, path)
        provider = _provider_for(target)
        if differs(node):
            if not (provider and provider.name in GENERATORS):
                raise self.differing()
            self._unseeded.append(path)
            return lambda: target
        if isinstance(target, StateOf):
            return self._targets.new_state(target.parameter, node, path)
        if provider:
            if kind == provider.name:
                return self._plan_object(provider, target, node["state"], path, lent)
        elif providers.is_array(target):
            if step := self._plan_array(target, node, path, lent):
                return step
        elif isinstance(target, dict) and kind in MAPPINGS:
            return self._plan_mapping(target, node, path, lent)
        elif isinstance(target, list | tuple) and kind in ("list", "tuple"):
            return self._plan_sequence(target, node, path, lent)
        if not lent and (not path or _is_live(target)):
            raise UnsupportedError(f"it is a {type(target).__name__}, but a {kind} was saved")
        value = self._new_value(target, node, path)
        if not lent and isinstance(target, set | deque | bytearray):
            self._claim(target, node, path)
            return lambda: _replace_members(target, value())
        return value

    def differing(self) -> UnsupportedError:
        return UnsupportedError(
            f"it differed between ranks, and {self._sizes}; save it as a moorage.Shard, or leave "
            "it out of the state given to restore"
        )

    def _new_value(self, target: Any, node: Any, path: Path) -> Step:
        if not isinstance(node, dict | list):
            return lambda: node
        if isinstance(target, set | frozenset) and holds(node, lambda each: "state" in each):
            if isinstance(node, list) or kind_of(node) not in ("set", "frozenset"):
                raise UnsupportedError(f"it is a set, but a {kind_of(node)} was saved")
            members = [self._key(item, target, path) for item in node["items"]]
            return lambda: COLLECTIONS[node["provider"]](members)
        self._early.append(step := functools.cache(self.new(node, path)))
        return step

    def _new(self, node: Any, path: Path) -> Step:
        if differs(node):
            raise self.differing()
        return super()._new(node, path)

    def new_array(self, node: Any, path: Path) -> Step:
        if self._make_room and "offloaded" in node:
            room = self._make_room(self.saved_shape(node, path))
            return self._targets.fill(room, room.__moorage_block__(), node, path)
        return self._targets.new(node, path)

    def new_object(self, node: Any, path: Path) -> Step:
        if not providers.provider_named(name := node["provider"]):
            raise UnsupportedError(f"it needs the provider {name!r}; call moorage.register first")
        if providers.needs_target(name):
            if holds(node, differs):
                raise self.differing()
            raise UnsupportedError(
                "an object was saved here, and the state has none to load it into"
            )
        return super().new_object(node, path)

    def _plan_array(self, target: Any, node: Any, path: Path, lent: bool) -> Step | None:
        try:
            block: Any = providers.block_for(target)
        except UnsupportedError:
            if lent:  # Such as a lazy module's parameter.
                return None
            raise
        is_bound = block.saved_region or isinstance(target, Block) or keeps_own_bytes(target)
        if not lent or (is_bound and kind_of(node) in ARRAYS):
            return self._targets.fill(target, block, node, path)
        if not self._targets.fits(block, node):
            return None
        return self._targets.offer(target, block, node, path)

    def _claim(self, target: Any, node: Any, path: Path) -> None:
        first, first_path, _ = self._claims.setdefault(id(target), (node, path, target))
        if first is not node and not self._are_equal(first, node):
            raise same_object(first_path)

    def _are_equal(self, one: Any, other: Any) -> bool:
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            if "array" in one:
                arrays = (self.source.array(node, self.rank) for node in (one, other))
                return self.source.are_equal(*arrays)
            return differs(one) or all(self._are_equal(one[field], other[field]) for field in one)
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(map(self._are_equal, one, other))
        return bool(one == other)

    def _key(self, node: Any, others: Any, path: Path) -> Any:
        """A key or a set's member. The others show which type an enum is of."""
        if not isinstance(node, dict):
            return node
        if node["provider"] == "tuple":
            columns = [*zip(*(key for key in others if isinstance(key, tuple)), strict=False)]
            return tuple(
                self._key(item, columns[index] if index < len(columns) else (), path)
                for index, item in enumerate(node["items"])
            )
        if providers.needs_target(node["provider"]):
            alike = {
                type(key): (provider, key)
                for key in others
                if (provider := _provider_for(key)) and provider.name == node["provider"]
            }
            if len(alike) == 1:
                ((provider, key),) = alike.values()
                state = node["state"]
                if _is_immutable(key) and not holds(state, lambda each: "state" in each):
                    return provider.put(key, self._reader.new(state, path)())
        if holds(node, differs):
            raise self.differing()
        if holds(node, lambda each: "state" in each):
            self.new(node, path)  # Raises if `load` would give a bare state for it.
        return self._reader.new(node, path)()

    def members(self, node: Any, target: Any, path: Path) -> dict[Any, Any]:
        return {self._key(key, target, path): item for key, item in node["items"]}

    def _plan_mapping(self, target: dict[Any, Any], node: Any, path: Path, lent: bool) -> Step:
        saved = self.members(node, target, path)
        if not lent:
            self._claim(target, node, path)
            for key, value in target.items():
                # Deeper down, a plain entry may be one that the run had since removed.
                if key not in saved and (not path or _is_live(value)):
                    raise self.fault((*path, key), "the checkpoint has no such key")
        steps = {}
        for key, item in saved.items():
            if key not in target and (
                is_of_some_ranks(item) or (not lent and holds(item, differs))
            ):
                self._skipped.append((*path, key))
            else:
                if "metadata" in node and differs(item) and str(key).endswith(_STATISTICS):
                    item = item["first"]
                member = target.get(key, _ABSENT)
                steps[key] = self._plan(member, item, (*path, key), lent=lent)
        if lent:
            return self._new_mapping(node, steps, path)

        def fill() -> Any:
            values = {key: step() for key, step in steps.items()}
            target.clear()
            for key, value in values.items():
                target[key] = value
            return target

        return fill

    def _new_mapping(self, node: Any, steps: dict[Any, Step], path: Path) -> Step:
        metadata = self.new(node["metadata"], path) if "metadata" in node else None
        return lambda: mapping_of(node, {key: step() for key, step in steps.items()}, metadata)

    def _plan_sequence(self, target: Any, node: Any, path: Path, lent: bool) -> Step:
        items = node if isinstance(node, list) else node["items"]
        if not lent:
            if isinstance(target, list):
                self._claim(target, node, path)
            if _is_live(target[len(items) :]):
                raise UnsupportedError(f"it has {len(target)} items, but {len(items)} were saved")
        steps = [
            self._plan(target[at] if at < len(target) else _ABSENT, item, (*path, at), lent=lent)
            for at, item in enumerate(items)
        ]

        def fill() -> Any:
            values = [step() for step in steps]
            if isinstance(target, list) and not lent:
                target[:] = values
                return target
            if len(getattr(target, "_fields", ())) == len(values) > 0:
                return target._make(values)
            return values if isinstance(node, list) else tuple(values)

        return fill

    def _plan_object(
        self, provider: Provider, target: Any, node: Any, path: Path, lent: bool
    ) -> Step:
        if not _is_immutable(target):
            self._claim(target, node, path)
        has_keys = provider.name == "state_dict" and kind_of(node) in MAPPINGS
        if provider.name in RECORDS:
            state = self._plan_record(provider, target, node, path, lent)
        elif has_keys and is_a(target, "torch.nn", "Module"):
            state = self._plan_module(target, node, path)
        elif has_keys and is_a(target, "torch.optim", "Optimizer"):
            template = OptimizerTemplate(self, target, path).for_saved(node)
            state = self._plan(template, node, path, lent=True)
        elif provider.name in GENERATORS or _is_plain(node):
            state = self._new_value(_ABSENT, node, path)
        else:
            state = self._plan(_template(provider, target), node, path, lent=True)
        step = functools.partial(self.guarded, path, lambda: _put(provider, target, state()))
        if provider.name == "enum" and _is_plain(node):
            step()  # It changes nothing, and raises if the enum has lost that member.
        return step

    def _plan_record(
        self, provider: Provider, target: Any, node: Any, path: Path, lent: bool
    ) -> Step:
        fields = provider.get(target)
        if provider.name == "dataclass" and not differs(node):
            for name in self.members(node, (), path).keys() - fields.keys():
                raise self.fault((*path, name), "it was saved, but the dataclass has no such field")
        return self._plan(fields, node, path, lent=lent)

    def _plan_module(self, module: Any, node: Any, path: Path) -> Step:
        """load_state_dict would cast dtypes silently, and stop half-way at a wrong shape."""
        saved, current = self.members(node, (), path), module.state_dict()
        for key, item in saved.items():
            if key not in current and not is_of_some_ranks(item):
                raise self.fault((*path, key), "it was saved, but the module has no such key")
        # By memory, since a wrapper may rename the keys.
        parameters, buffers = (
            {block.memory_identity() for block in map(_block_or_none, tensors) if block}
            for tensors in (module.parameters(), module.buffers())
        )
        steps = {}
        for key, value in current.items():
            if key not in saved:
                raise self.fault((*path, key), "the checkpoint has no such key")
            item, place, block = saved[key], (*path, key), _block_or_none(value)
            if getattr(value, "is_meta", False) and not hasattr(value, "materialize"):
                raise self.fault(place, "it is on the meta device; call to_empty() before restore")
            identity = block.memory_identity() if block else None
            if differs(item) and identity in buffers:
                item = item["first"]
            # A buffer of another shape is left to the module, since some resize theirs on loading.
            is_filled = block and (
                identity in parameters
                or (identity in buffers and self.saved_shape(item, place) == tuple(value.shape))
            )
            steps[key] = self._plan(value, item, place, lent=not is_filled)
        return self._new_mapping(node, steps, path)

    def saved_shape(self, node: Any, path: Path) -> tuple[int, ...] | None:
        if kind_of(node) not in ARRAYS:
            return None
        return tuple(self.guarded(path, self.source.array, node, self.rank).whole.shape)


def _put(provider: Provider, target: Any, state: Any) -> Any:
    """A `put` that fills its target may well forget to return it."""
    value = provider.put(target, state)
    return target if value is None else value


def _template(provider: Provider, target: Any) -> Any:
    try:
        return provider.get(target)
    except Exception:  # An object may have no state to show until it has run or been loaded.
        return _ABSENT


def _block_or_none(value: object) -> Block | None:
    try:
        return None if providers.users_provider_for(value) else providers.block_for(value)
    except UnsupportedError:
        return None


def _replace_members(target: Any, value: Any) -> Any:
    if not isinstance(value, type(target)):
        return value
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(value)
    return target
