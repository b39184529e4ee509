"""Find the arrays that several ranks hold alike, so that each is written once.

Nothing is assumed from how a model is wrapped: batch-norm statistics, local SGD and random
generators all differ between ranks that look like replicas. Plain arrays are compared by content,
at every save. Pieces of a sharded array are the same if they lie in the same place.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping

import xxhash

from moorage.checkpoint.layout import Rows
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.ranks import Ranks
from moorage.policies.sharing import Size, portion

# Enough to rule out most arrays that differ without reading them.
_SAMPLE_BYTES = 256
_READ_BYTES = 1 << 20
_LEAST = -(2**63)

Digest = Callable[[Block], bytes]


def digest(block: Block) -> bytes:
    """16 bytes that stand for the block's content."""
    if address := block.host_address():
        return xxhash.xxh3_128_digest((ctypes.c_char * block.size_bytes).from_address(address))
    running, room = xxhash.xxh3_128(), memoryview(bytearray(min(block.size_bytes, _READ_BYTES)))
    for start in range(0, block.size_bytes, _READ_BYTES):
        block.read(start, piece := room[: block.size_bytes - start])
        running.update(piece)
    return running.digest()


def share_out(blocks: Mapping[str, Block], ranks: Ranks, digest_of: Digest) -> dict[str, Rows]:
    """For each array that other ranks hold too, the rows that this one writes. Collective."""
    if ranks.size == 1:
        return {}
    names = {_key(name, block): name for name, block in blocks.items()}
    everywhere = [names[key] for key in _held_by_all(list(names), ranks)]
    plain = [name for name in everywhere if not blocks[name].saved_region]
    differing = _differing(plain, [blocks[name] for name in plain], ranks, digest_of)
    shared = _portions(
        [n for n in everywhere if n not in differing], blocks, ranks.size, ranks.rank
    )
    # Ranks with the very same pieces are replicas of one shard, as under hybrid sharding.
    pieces = {
        k: name for k, name in names.items() if blocks[name].saved_region and name not in shared
    }
    mine = _number(repr(list(pieces)).encode())
    lists = ranks.largest([mine if rank == ranks.rank else _LEAST for rank in range(ranks.size)])
    twins = [rank for rank, theirs in enumerate(lists) if theirs == mine]
    return shared | _portions([*pieces.values()], blocks, len(twins), twins.index(ranks.rank))


def _number(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) + _LEAST


def _key(name: str, block: Block) -> int:
    address = None if block.saved_region else block.host_address()
    sample = ctypes.string_at(address, min(block.size_bytes, _SAMPLE_BYTES)) if address else b""
    described = name, block.saved_kind, block.saved_dtype, block.shape, block.saved_region
    return _number(repr(described).encode() + sample)


def _held_by_all(keys: list[int], ranks: Ranks) -> list[int]:
    """In rank 0's order."""
    (count,) = ranks.largest([0 if ranks.rank else len(keys)])
    if not count:
        return []
    offered, own = ranks.largest([_LEAST] * count if ranks.rank else keys), set(keys)
    missing = ranks.largest([key not in own for key in offered])
    return [key for key, absent in zip(offered, missing, strict=True) if not absent]


def _differing(names: list[str], blocks: list[Block], ranks: Ranks, digest_of: Digest) -> set[str]:
    if not names:
        return set()
    votes = []
    for block in blocks:
        try:
            high, low = struct.unpack("qq", digest_of(block))
        except Exception:  # The other ranks must still be met. The copy will raise it again.
            high = low = ranks.rank
        votes += [high, ~high, low, ~low]
    # The largest is the complement of the complements' largest only if all are the same.
    found = ranks.largest(votes)
    equal = [found[at] == ~found[at + 1] for at in range(0, len(found), 2)]
    return {name for at, name in enumerate(names) if not all(equal[2 * at : 2 * at + 2])}


def _portions(
    names: list[str], blocks: Mapping[str, Block], writers: int, writer: int
) -> dict[str, Rows]:
    sizes = [Size(max((*blocks[name].shape[:1], 1)), blocks[name].size_bytes) for name in names]
    taken = portion(sizes, writers, writer)
    return {name: taken.get(index) for index, name in enumerate(names)}
