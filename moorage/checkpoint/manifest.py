"""The manifest: JSON that describes a checkpoint and ends with its own checksum."""

from typing import Annotated, Any

import msgspec
import xxhash

from moorage.errors import CheckpointError

FORMAT = "moorage-checkpoint"
VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]


class DamagedError(CheckpointError):
    """A checkpoint is not whole."""


class NewerFormatError(DamagedError):
    """A checkpoint may be whole, but this release cannot tell."""


class Array(msgspec.Struct, frozen=True, gc=False):
    """Where one array's bytes are, in C order."""

    provider: str
    dtype: str
    shape: tuple[Count, ...]
    # The whole of which this is a piece, and where in it the piece begins.
    global_shape: tuple[Count, ...]
    offsets: tuple[Count, ...]
    # "rank": the array is this rank's own, whatever other ranks hold under its name.
    # "replicated", "sharded": a piece of an array whose other pieces have its name in other shards.
    placement: str
    file: str
    start: Count
    size_bytes: Count


class Contents(msgspec.Struct, frozen=True):
    """One rank's state: a tree whose leaves name arrays, or aliases of arrays."""

    tree: Any
    arrays: dict[str, Array]
    aliases: dict[str, str]


class File(msgspec.Struct, frozen=True):
    name: str
    size_bytes: Count
    chunk_bytes: Annotated[int, msgspec.Meta(ge=1)]
    xxh3: list[str]


class Shard(msgspec.Struct, frozen=True):
    rank: Count
    files: list[File]
    # Contents, left unparsed: a flusher need not understand the library that it serves.
    contents: msgspec.Raw


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """With a single shard, this is also the record that a flusher publishes."""

    format: str = FORMAT
    version: int = VERSION
    attempt: int
    sequence: int
    step: int
    captured_at: float
    ranks: int
    shards: list[Shard]


class _Heading(msgspec.Struct):
    version: int


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def _ending(body: bytes) -> bytes:
    return b',"xxh3":"%s"}\n' % checksum(body).encode()


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest).removesuffix(b"}")
    return body + _ending(body)


def decode(raw: bytes) -> Manifest:
    try:
        version = msgspec.json.decode(raw, type=_Heading).version
        if version > VERSION:
            raise NewerFormatError(
                f"it has format version {version}, and this Moorage reads up to {VERSION}; "
                "upgrade Moorage"
            )
        body = raw[: -len(_ending(b""))]
        if raw != body + _ending(body):
            raise DamagedError("the manifest does not match its checksum")
        return msgspec.json.decode(raw, type=Manifest)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise DamagedError(f"the manifest is unreadable: {error}") from error
