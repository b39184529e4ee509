"""The part of a checkpoint that is to be exported, as plain values and arrays not yet read."""

from dataclasses import dataclass
from typing import Any

from moorage.checkpoint.catalog import Cover
from moorage.checkpoint.providers.values import MAPPINGS
from moorage.checkpoint.rebuild import Rebuilder, Step, kind_of
from moorage.checkpoint.resize import differs, merged_tree
from moorage.checkpoint.snapshot import Path
from moorage.checkpoint.source import Source
from moorage.errors import BadInputError
from moorage.units import format_count, printable

_MOST_CHOICES = 8


@dataclass(frozen=True, eq=False)
class Unread:
    """A whole array. Its dtype is spelled as in the manifest."""

    dtype: str
    cover: Cover


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


class Selection(Rebuilder):
    """Without a `rank`, all ranks are put together; where they differ, the lowest wins."""

    verb = "export"

    def __init__(self, source: Source, key: str | None, rank: int | None) -> None:
        super().__init__(source, rank or 0, at_once=True)
        ranks = source.catalog.ranks
        if not 0 <= self.rank < ranks:
            raise BadInputError(f"--rank={rank}: {format_count(ranks, 'rank')} saved it, from 0 up")
        self.differed: list[str] = []
        if rank is None and ranks > 1:
            node = self.guarded((), merged_tree, source)
        else:
            node = source.catalog.tree(self.rank)
        path: Path = ()
        if key is not None:
            node, path = self._find(node, key)
        self.value = self.new(node, path)()

    def _find(self, node: Any, key: str) -> tuple[Any, Path]:
        path: Path = ()
        rest = key.strip("/") or key
        while True:
            while isinstance(node, dict) and (differs(node) or "state" in node):
                if differs(node):
                    self.differed.append(name_of(path))
                    self.rank = node["rank"]
                node = node["first" if differs(node) else "state"]
            members = _members(node)
            # The longest, since a key may itself hold a slash.
            name = max(
                (n for n in members if f"{rest}/".startswith(f"{n}/")), key=len, default=None
            )
            if name is None:
                if inner := _submodule(node, f"{rest}."):
                    return inner, (*path, rest)
                choices = ", ".join([*members][:_MOST_CHOICES])
                choices += ", ..." * (len(members) > _MOST_CHOICES)
                held = f"has {choices}" if members else "has no members"
                fault = f"--key={key}: {name_of(path) or 'the state'} {held}"
                raise BadInputError(printable(fault, 1000))
            node, path, rest = members[name], (*path, name), rest[len(name) + 1 :]
            if not rest:
                return node, path

    def _new(self, node: Any, path: Path) -> Step:
        if not differs(node):
            return super()._new(node, path)
        self.differed.append(name_of(path))
        outer, self.rank = self.rank, node["rank"]
        try:
            return self.new(node["first"], path)
        finally:
            self.rank = outer

    def new_object(self, node: Any, path: Path) -> Step:
        return self.new(node["state"], path)

    def new_array(self, node: Any, path: Path) -> Step:
        saved = self.source.array(node, self.rank)
        array = Unread(saved.piece.dtype, self.source.catalog.cover(saved, saved.whole))
        return lambda: array


def _members(node: Any) -> dict[str, Any]:
    if kind_of(node) in MAPPINGS:
        return {str(key): item for key, item in node["items"] if not isinstance(key, dict)}
    items = node.get("items", []) if isinstance(node, dict) else node
    return {str(at): item for at, item in enumerate(items)} if isinstance(items, list) else {}


def _submodule(node: Any, prefix: str) -> Any:
    """The state dict of a module's child, such as the `module` that DDP wraps."""

    def within(mapping: Any, ending: str) -> Any:
        pairs = ((f"{key}{ending}", item) for key, item in _members(mapping).items())
        inner = [(key.removeprefix(prefix), item) for key, item in pairs if key.startswith(prefix)]
        return mapping | {"items": [[key.removesuffix(ending), item] for key, item in inner]}

    if kind_of(node) not in MAPPINGS or not (found := within(node, ""))["items"]:
        return None
    return found | {"metadata": within(node["metadata"], ".")} if "metadata" in node else found
