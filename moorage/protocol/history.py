"""What a history and its flusher say to each other, as packets.

OpenHistory is answered by Ready or Refused. The history decides where each frame goes, and the
flusher moves the bytes. It finishes what it has been given whether or not the job lives.
"""

from typing import Annotated, NamedTuple

import msgspec

from moorage.protocol.flusher import Count, Positive, Refused

VERSION = 1
MOST_LEVELS = 6
# With a frame's contents, so many fit in a packet twice.
MOST_EXTENTS = 64
MOST_PARTS = 32

# The start and size of each piece, in whole blocks.
Extents = list[tuple[int, int]]


class OpenHistory(msgspec.Struct, tag="open-history", frozen=True):
    """With descriptors: the folder, the host cache, and a scratch file for each level."""

    version: int
    attempt: Positive
    umask: Count
    cache_bytes: Positive


class Ready(msgspec.Struct, tag="ready", frozen=True):
    version: int


class Spot(NamedTuple):
    level: Count
    extents: Extents


class Place(NamedTuple):
    """Where a frame lies in the history's folder."""

    file: str
    start: Count
    size_bytes: Positive
    xxh3: str
    # Of each part, if it has several.
    parts: tuple[str, ...] = ()


class Record(msgspec.Struct, frozen=True):
    number: Count
    place: Place
    # The library's own description, which the flusher passes on unread.
    contents: msgspec.Raw


class Write(msgspec.Struct, tag="write", frozen=True):
    """Make a frame durable: from the cache, through a level, or from a level alone."""

    ticket: int
    size_bytes: Positive
    cached: Extents | None
    staged: Spot | None
    xxh3: str | None
    number: Count
    contents: msgspec.Raw
    # The size of each part, if it has several. Each begins on a block's boundary.
    parts: Annotated[tuple[Positive, ...], msgspec.Meta(max_length=MOST_PARTS)] = ()
    # The rank and attempt of a frame's owner, who then lists it in its own index.
    owner: tuple[Count, Positive] | None = None


class Note(msgspec.Struct, tag="note", frozen=True):
    """For the index. It is kept until it has been committed, in order."""

    ticket: int
    frames: list[Record] = []
    # A key, and the last of its serial numbers that no longer counts.
    dropped: list[tuple[int, int]] = []
    # Frames that will never be written.
    void: list[int] = []
    # Files to delete afterwards.
    unused: list[str] = []


class Cancel(msgspec.Struct, tag="cancel", frozen=True):
    """A frame that is already being written becomes durable all the same."""

    ticket: int


class Hurry(msgspec.Struct, tag="hurry", frozen=True):
    """The job is waiting: commit without gathering more."""


class Staged(msgspec.Struct, tag="staged", frozen=True):
    """The level has the frame; or it has failed, and the frame goes on from the cache."""

    ticket: int
    xxh3: str
    fault: str | None = None


class Written(msgspec.Struct, tag="written", frozen=True):
    """These have crossed the link, and wait for a commit."""

    tickets: list[int]
    size_bytes: int
    took_s: float


class Durable(msgspec.Struct, tag="durable", frozen=True):
    # A note has no place.
    tickets: list[tuple[int, Place | None]]


class Cancelled(msgspec.Struct, tag="cancelled", frozen=True):
    ticket: int


class Failed(msgspec.Struct, tag="failed", frozen=True):
    """With no ticket, it is notes that could not be committed."""

    ticket: int | None
    reason: str
    # The level's copy is no good.
    is_damaged: bool = False


ToFlusher = Write | Note | Cancel | Hurry
FromFlusher = Ready | Refused | Staged | Written | Durable | Cancelled | Failed
TO_FLUSHER: msgspec.json.Decoder[ToFlusher] = msgspec.json.Decoder(ToFlusher)
FROM_FLUSHER: msgspec.json.Decoder[FromFlusher] = msgspec.json.Decoder(FromFlusher)
