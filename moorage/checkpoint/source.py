"""One checkpoint, opened for reading."""

from collections.abc import Sequence
from typing import Any

from moorage.checkpoint.catalog import Catalog, Saved
from moorage.checkpoint.chunks import Chunks
from moorage.checkpoint.copies import Copy
from moorage.checkpoint.folder import CheckpointId
from moorage.checkpoint.manifest import Manifest
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.transfer import Transfer


class Source:
    def __init__(
        self, which: CheckpointId, found: Manifest, copies: Sequence[Copy], budget_bytes: int
    ) -> None:
        self.which, self.manifest = which, found
        self.catalog = Catalog(found)
        self.chunks = Chunks(self.catalog.files, copies, which.name)
        self.transfer = Transfer(self.chunks, budget_bytes)

    def array(self, node: Any, rank: int) -> Saved:
        """In a tree merged from several ranks', a node says whose it is."""
        return self.catalog.find(node.get("rank", rank), node["array"])

    def are_equal(self, one: Saved, other: Saved) -> bool:
        """Sharded arrays of two names are read: FSDP's, one for each tensor rank, are equal."""
        if (one.is_sharded, one.whole) != (other.is_sharded, other.whole):
            return False
        if one.is_sharded and one.name == other.name:
            return True
        if one.stored == other.stored and one.piece.placement == other.piece.placement != "rank":
            return True
        try:
            return one.piece.dtype == other.piece.dtype and self.transfer.are_equal(
                *(self.catalog.cover(saved, saved.whole) for saved in (one, other))
            )
        except UnsupportedError:  # The ranks saved only part of one.
            return False
