"""What the library and its flusher say to each other, as packets.

Open is answered by Opened or Refused. The flusher lends slots of the pool ahead of need, and lends
each again once it is written, so a capture that fits goes on while the flusher or its disk stalls.
A save is Begin, Filled for its chunks in any order, and End; its outcome is Durable or Failed. Bulk
data never crosses the socket. Once End is sent the save is captured: the flusher finishes it
whether or not the job lives.
"""

from typing import Annotated, NamedTuple

import msgspec

VERSION = 1

# So many numbers or checksums fit in a packet.
MOST_IN_A_PACKET = 256

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class Open(msgspec.Struct, tag="open", frozen=True):
    """Opens every connection, with descriptors: the checkpoint folder, and any node-local one."""

    version: int
    attempt: Positive = 1
    rank: Count = 0
    ranks: Positive = 1
    keep: Positive = 1
    # The job's, since a flusher that the node daemon started has the daemon's.
    umask: Count = 0o077
    # The most of the pool that this client wants to hold at once.
    pool_bytes: Positive | None = None


class Opened(msgspec.Struct, tag="opened", frozen=True):
    """With one descriptor: the pool, to be mapped whole. A slot holds one chunk."""

    version: int
    pool_bytes: int
    chunk_bytes: int


class Refused(msgspec.Struct, tag="refused", frozen=True):
    reason: str


class Want(msgspec.Struct, tag="want", frozen=True):
    """Have room ready for a save of about this size."""

    size_bytes: Count


class Grant(msgspec.Struct, tag="grant", frozen=True):
    """The slots at these offsets are the client's, until it fills or returns them."""

    offsets: list[int]
    # Those that it was not the last to hold, and whose pages may be others than it has pinned.
    fresh: list[int] = []
    # They may have no pages yet, and whoever writes first is charged for those. A client that must
    # not be, or gets none, returns them. Once it has returned any slot, it is lent no bare ones.
    is_bare: bool = False
    # The flusher is still allocating the rest of the client's share.
    more_will_come: bool = False


class NoRoom(msgspec.Struct, tag="no-room", frozen=True):
    """The kernel has no memory for even one slot."""

    reason: str


class Reclaim(msgspec.Struct, tag="reclaim", frozen=True):
    """Other clients need slots: return this many, as far as they are idle."""

    slots: int


class Returned(msgspec.Struct, tag="returned", frozen=True):
    offsets: list[int]


class Begin(msgspec.Struct, tag="begin", frozen=True):
    """Start a save. Its parts are the files in order, and then the JSON that describes them."""

    sequence: Positive
    step: int
    captured_at: float
    # Name and size of each file.
    files: list[tuple[str, Count]]
    # Checkpoints that restore found damaged, which must not count towards `keep`.
    damaged: list[str] = []
    # No rank still waits for a save before this one.
    settled_before: Count = 0


class Chunk(NamedTuple):
    part: Count
    start: Count
    size_bytes: Positive
    pool_offset: Count


class Filled(msgspec.Struct, tag="filled", frozen=True):
    """These slots hold their bytes, and are the flusher's again."""

    chunks: list[Chunk]


class End(msgspec.Struct, tag="end", frozen=True):
    """The save is captured, or else is given up for this reason."""

    broken_off: str | None = None


class Cancel(msgspec.Struct, tag="cancel", frozen=True):
    """The save has failed on another rank."""

    sequence: int


class Staged(msgspec.Struct, tag="staged", frozen=True):
    """This rank's shard is whole on the node-local disk, or else is not, for this reason."""

    sequence: int
    fault: str | None = None


class Durable(msgspec.Struct, tag="durable", frozen=True):
    """The checkpoint is committed, with the shards of all ranks."""

    sequence: int


class Failed(msgspec.Struct, tag="failed", frozen=True):
    sequence: int
    reason: str


class Locate(msgspec.Struct, tag="locate", frozen=True):
    """Where in the pool did chunks with these checksums last lie?"""

    checksums: list[str]


class Located(msgspec.Struct, tag="located", frozen=True):
    """Only a hint: the slots are not held, so the reader must check what it copies."""

    offsets: list[int | None]


class Goodbye(msgspec.Struct, tag="goodbye", frozen=True):
    """No restart will come for what this client left in the pool."""


ToFlusher = Open | Want | Returned | Begin | Filled | End | Cancel | Locate | Goodbye
FromFlusher = Opened | Refused | Grant | NoRoom | Reclaim | Staged | Durable | Failed | Located
TO_FLUSHER: msgspec.json.Decoder[ToFlusher] = msgspec.json.Decoder(ToFlusher)
FROM_FLUSHER: msgspec.json.Decoder[FromFlusher] = msgspec.json.Decoder(FromFlusher)
