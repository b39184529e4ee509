"""What a manifest says, checked: each rank's tree, and which pieces make up an array."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec

from moorage.checkpoint import manifest
from moorage.checkpoint.boxes import Box
from moorage.checkpoint.folder import MANIFEST, SHARD_FILE, CheckpointId, Folder
from moorage.checkpoint.manifest import Array, DamagedError, Manifest
from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.providers.dtypes import UnsupportedError

# Far above what is written. A chunk is held in memory whole.
_LARGEST_CHUNK_BYTES = 256 << 20


def read_manifest(folder: Folder, which: CheckpointId) -> Manifest:
    try:
        found = manifest.decode(folder.read(f"{which.name}/{MANIFEST}"))
    except OSError as error:
        raise DamagedError(f"{MANIFEST}: {error.strerror}") from error
    ranks = [shard.rank for shard in found.shards]
    if not 0 < found.ranks == len(ranks) or ranks != list(range(found.ranks)):
        raise DamagedError(f"the manifest does not have one shard for each of {found.ranks} ranks")
    if not 0 <= found.step < 2**63:
        raise DamagedError(f"the manifest has the step {found.step}")
    names = set()
    for file in (file for shard in found.shards for file in shard.files):
        if not SHARD_FILE.fullmatch(file.name) or file.name in names:
            raise DamagedError(f"the manifest names {file.name!r}, which is no shard, or twice")
        names.add(file.name)
        chunks = -(-file.size_bytes // file.chunk_bytes)
        if len(file.xxh3) != chunks or file.chunk_bytes > _LARGEST_CHUNK_BYTES:
            raise DamagedError(f"the manifest's checksums for {file.name} do not fit its size")
    return found


class _Contents(msgspec.Struct):
    tree: msgspec.Raw
    arrays: dict[str, Array]
    aliases: dict[str, str]


class Saved(msgspec.Struct, frozen=True, gc=False):
    """An array as one rank's tree names it."""

    rank: int
    name: str
    # The name that it is stored under, and one of its pieces: the rank's own, if it has one.
    stored: str
    piece: Array
    item_bytes: int
    whole: Box

    @property
    def is_sharded(self) -> bool:
        return self.piece.placement == "sharded"


class Cover(msgspec.Struct, frozen=True, gc=False):
    """A box of an array, and the piece from which each part of it comes. No two parts overlap."""

    box: Box
    item_bytes: int
    parts: tuple[tuple[Array, Box], ...]
    # Set if the box is exactly this piece, as it nearly always is.
    piece: Array | None = None

    @property
    def size_bytes(self) -> int:
        return self.piece.size_bytes if self.piece else self.box.elements * self.item_bytes

    def identity(self) -> object:
        """Equal for two covers of the same bytes on disk."""
        if self.piece:
            return self.box, self.piece.file, self.piece.start
        return self.box, frozenset((piece.file, piece.start, part) for piece, part in self.parts)

    def bands(self, size_bytes: int) -> Iterator["Cover"]:
        """The same bytes in order, about that many at a time."""
        step = max(1, size_bytes // (self.item_bytes or 1))
        for first in range(0, self.box.elements if self.parts else 0, step):
            for box in self.box.cut(first, min(first + step, self.box.elements)):
                inside = ((piece, part.overlap(box)) for piece, part in self.parts)
                yield Cover(box, self.item_bytes, tuple((p, part) for p, part in inside if part))


def box_of(piece: Array) -> Box:
    return Box(piece.offsets, piece.shape)


class Catalog:
    """Parses a rank's contents only when they are asked for."""

    def __init__(self, found: Manifest) -> None:
        self.ranks = found.ranks
        self.files = {file.name: file for shard in found.shards for file in shard.files}
        self._shards = found.shards
        self._parsed: dict[int, _Contents] = {}
        self._first_pieces: dict[tuple[str, str], Array] = {}

    def tree(self, rank: int) -> Any:
        return _decode(self._contents(rank).tree, Any)

    def _contents(self, rank: int) -> _Contents:
        if rank not in self._parsed:
            self._parsed[rank] = _decode(self._shards[rank].contents, _Contents)
        return self._parsed[rank]

    def find(self, rank: int, name: str) -> Saved:
        contents = self._parsed.get(rank) or self._contents(rank)
        stored = contents.aliases.get(name, name)
        piece = contents.arrays.get(stored) or self._first_pieces.get((name, stored))
        if piece is None:
            if (piece := next(self._shared_pieces(name, stored), None)) is None:
                raise DamagedError(f"the manifest has no piece of the array {name!r}")
            self._first_pieces[name, stored] = piece
        if piece.placement not in ("rank", "replicated", "sharded"):
            raise UnsupportedError(f"it has a {piece.placement!r} array; upgrade Moorage")
        item_bytes, whole = dtypes.item_bytes(piece.dtype), Box.whole(piece.global_shape)
        saved = Saved(rank, name, stored, piece, item_bytes, whole)
        self._check(saved, piece)
        return saved

    def _shared_pieces(self, name: str, stored: str) -> Iterator[Array]:
        for rank in range(self.ranks):
            contents = self._contents(rank)
            if (piece := contents.arrays.get(stored)) and piece.placement == "replicated":
                yield piece
            # Tied shards are aliases only on the ranks where they are not empty.
            piece = contents.arrays.get(contents.aliases.get(name, name))
            if piece and piece.placement == "sharded":
                yield piece

    def cover(self, saved: Saved, box: Box) -> Cover:
        """The rank's own piece comes first: pieces may overlap, as with ghost cells."""
        own = saved.piece
        if own.size_bytes and box == (own.offsets, own.shape):
            return Cover(box, saved.item_bytes, ((own, box),), own)
        if not box.elements * saved.item_bytes:
            return Cover(box, saved.item_bytes, ())
        missing, parts = [box], []
        for piece in self._pieces(saved):
            held = box_of(piece)
            if not held.overlap(box):
                continue
            rest: list[Box] = []
            for gap in missing:
                if part := gap.overlap(held):
                    parts.append((piece, part))
                rest += gap.without(part) if part else [gap]
            if not (missing := rest):
                exact = piece if held == box and len(parts) == 1 else None
                return Cover(box, saved.item_bytes, tuple(parts), exact)
        fault = f"no rank saved the part of shape {missing[0].shape} at {missing[0].offsets}"
        if saved.is_sharded:
            raise UnsupportedError(fault)
        raise DamagedError(f"{saved.name}: {fault}")

    def _pieces(self, saved: Saved) -> Iterator[Array]:
        yield (first := saved.piece)
        for piece in self._shared_pieces(saved.name, saved.stored):
            if piece.placement != first.placement:
                continue
            if (piece.dtype, piece.global_shape) != (first.dtype, first.global_shape):
                raise UnsupportedError(
                    f"one rank saved a piece of {first.dtype} {first.global_shape}, and "
                    f"another of {piece.dtype} {piece.global_shape}"
                )
            self._check(saved, piece)
            yield piece

    def _check(self, saved: Saved, piece: Array) -> None:
        file = self.files.get(piece.file)
        if not (
            file
            and piece.start + piece.size_bytes <= file.size_bytes
            and piece.size_bytes == math.prod(piece.shape) * saved.item_bytes
            and (saved.whole == (piece.offsets, piece.shape) or _is_a_part(piece))
        ):
            raise DamagedError(f"the manifest's numbers for the array {saved.name!r} are absurd")


def _is_a_part(piece: Array) -> bool:
    axes = piece.offsets, piece.shape, piece.global_shape
    return (
        piece.placement != "rank"
        and len(set(map(len, axes))) == 1
        and all(start + size <= end for start, size, end in zip(*axes, strict=True))
    )


def _decode(raw: msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise DamagedError(f"the manifest is unreadable: {error}") from error
