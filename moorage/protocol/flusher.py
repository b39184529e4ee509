"""What the library and its flusher say to each other, as packets.

Open is answered by Opened or Refused. A save is then Begin, a Grant and a Filled for each chunk,
and at last Durable or Failed. Bulk data goes through the pool, never through the socket. Once the
last Filled is sent the save is captured: the flusher finishes it whether or not the job lives.
"""

from typing import Annotated

import msgspec

VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


class Open(msgspec.Struct, tag="open", frozen=True):
    """Opens every connection, with one descriptor: the checkpoint folder."""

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
    """With one descriptor: the pool, to be mapped whole."""

    version: int
    pool_bytes: int


class Refused(msgspec.Struct, tag="refused", frozen=True):
    reason: str


class Begin(msgspec.Struct, tag="begin", frozen=True):
    """Start a save. Its parts are the files in order, and then the JSON that describes them."""

    sequence: Positive
    step: int
    captured_at: float
    # Name and size of each file.
    files: list[tuple[str, Count]]
    contents_bytes: Positive
    # Checkpoints that restore found damaged, which must not count towards `keep`.
    damaged: list[str] = []


class Grant(msgspec.Struct, tag="grant", frozen=True):
    """Copy `size_bytes` of part number `part`, from `start`, to `pool_offset` in the pool."""

    part: int
    start: int
    size_bytes: int
    pool_offset: int


class Filled(msgspec.Struct, tag="filled", frozen=True):
    """The granted room at `pool_offset` holds its bytes, and is the flusher's again."""

    pool_offset: int


class Durable(msgspec.Struct, tag="durable", frozen=True):
    """The checkpoint is committed, with the shards of all ranks."""

    sequence: int


class Failed(msgspec.Struct, tag="failed", frozen=True):
    sequence: int
    reason: str


TO_FLUSHER: msgspec.json.Decoder[Open | Begin | Filled] = msgspec.json.Decoder(
    Open | Begin | Filled
)
FROM_FLUSHER: msgspec.json.Decoder[Opened | Refused | Grant | Durable | Failed] = (
    msgspec.json.Decoder(Opened | Refused | Grant | Durable | Failed)
)
