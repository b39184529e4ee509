"""One tree from those of all the ranks that saved, for a job with another number of ranks."""

from typing import Any

import msgspec

from moorage.checkpoint.providers.objects import RANDOM_GENERATORS
from moorage.checkpoint.providers.values import MAPPINGS
from moorage.checkpoint.rebuild import holds
from moorage.checkpoint.source import Source

# The provider of a node that was not the same on all ranks. Its "first" is its lowest "rank"'s.
DIFFERS = "(differs)"
GENERATORS = frozenset(provider.name for provider in RANDOM_GENERATORS)

# A node, and the ranks that saved it.
_Variant = tuple[Any, list[int]]


def differs(node: Any) -> bool:
    return isinstance(node, dict) and node["provider"] == DIFFERS


def is_of_some_ranks(node: Any) -> bool:
    """A sharded array under a key that only some ranks had, as in a pipeline."""
    return isinstance(node, dict) and "some" in node


def merged_tree(source: Source) -> Any:
    variants: dict[bytes, _Variant] = {}
    for rank in range(source.catalog.ranks):
        tree = source.catalog.tree(rank)
        variants.setdefault(msgspec.json.encode(tree), (tree, []))[1].append(rank)
    return _Merger(source).merge([*variants.values()], is_root=True)


def _distinct(variants: list[_Variant]) -> list[_Variant]:
    """By their JSON, since 1 == 1.0 == True. Thousands of ranks have few variants."""
    if len(variants) == 1:
        return variants
    found: dict[bytes, _Variant] = {}
    for node, ranks in variants:
        found.setdefault(msgspec.json.encode(node), (node, []))[1].extend(ranks)
    return [*found.values()]


def _outline(node: Any) -> object:
    """What must be the same for two nodes to be merged member by member."""
    if isinstance(node, list):
        return len(node)
    if not isinstance(node, dict):
        return msgspec.json.encode(node)
    count = None if node["provider"] in MAPPINGS else len(node.get("items", ()))
    return node["provider"], node.get("text"), node.get("maxlen"), count


class _Merger:
    def __init__(self, source: Source) -> None:
        self._source = source

    def merge(self, variants: list[_Variant], *, is_root: bool = False) -> Any:
        variants = _distinct(variants)
        first = variants[0][0]
        if any(_outline(node) != _outline(first) for node, _ in variants[1:]):
            return self._differing(variants)
        if isinstance(first, list):
            return [self._member(variants, index) for index in range(len(first))]
        if not isinstance(first, dict):
            return first
        if "array" in first:
            return self._array(variants)
        if first["provider"] in MAPPINGS:
            return self._mapping(variants, is_root)
        if first["provider"] in ("set", "frozenset") and len(variants) > 1:
            # Each process orders a set of strings in its own way.
            variants = [
                (node | {"items": sorted(node["items"], key=msgspec.json.encode)}, ranks)
                for node, ranks in variants
            ]
        merged = first | {f: self._member(variants, f) for f in ("items", "state") if f in first}
        if first["provider"] in GENERATORS and (
            self._source.catalog.ranks == 1 or holds(merged, differs)
        ):
            return self._differing(variants)
        return merged

    def _member(self, variants: list[_Variant], field: str | int) -> Any:
        return self.merge([(node[field], ranks) for node, ranks in variants])

    def _differing(self, variants: list[_Variant]) -> Any:
        node, ranks = variants[0]
        if isinstance(node, dict) and "array" in node:
            node = node | {"rank": ranks[0]}
        return {"provider": DIFFERS, "first": node, "rank": ranks[0]}

    def _array(self, variants: list[_Variant]) -> Any:
        source, (node, ranks) = self._source, variants[0]
        first = source.array(node, ranks[0])
        for other, holders in variants:
            # The other pieces of a sharded array are checked if and when they are used.
            for rank in holders[:1] if first.is_sharded else holders:
                if not source.are_equal(first, source.array(other, rank)):
                    return self._differing(variants)
        return node | {"rank": ranks[0]}

    def _mapping(self, variants: list[_Variant], is_root: bool) -> Any:
        members: dict[bytes, tuple[list[_Variant], list[_Variant]]] = {}
        for node, ranks in variants:
            for key, item in node["items"]:
                keys, items = members.setdefault(msgspec.json.encode(key), ([], []))
                keys.append((key, ranks))
                items.append((item, ranks))
        pairs = []
        for keys, items in members.values():
            key, item = self.merge(keys), self.merge(items)
            if holds(key, differs):
                return self._differing(variants)
            if len(items) < len(variants):
                if self._is_all_sharded(item):
                    item = item | {"some": True}
                elif is_root:
                    item = self._differing(items)
                else:
                    return self._differing(variants)
            pairs.append([key, item])
        return variants[0][0] | {"items": pairs}

    def _is_all_sharded(self, node: Any) -> bool:
        def is_sharded(node: Any) -> bool:
            return "array" in node and self._source.array(node, 0).is_sharded

        return (
            isinstance(node, dict)
            and holds(node, is_sharded)
            and not holds(node, lambda n: differs(n) or ("array" in n and not is_sharded(n)))
        )
