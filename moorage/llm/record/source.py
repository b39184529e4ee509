"""Gives a record's lines, from a file that may be gzipped, still growing, or cut by a kill."""

import codecs
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

CHUNK_BYTES = 1 << 18
_GZIP = b"\x1f\x8b\x08"
# Enough to hold a member's header, with a file's name, and its first line.
_PEEK_BYTES = 4096
# Deflate expands a thousandfold at most, so this bounds what one call can give.
_PIECE_BYTES = 1 << 14
# The longest real line is a few hundred bytes.
_LONGEST_LINE = 1 << 16
OPENING = re.compile(rb'\{\s*"kind"')


class Source:
    """Iterates over lists of lines. The chunks are the file's bytes."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        # Gzip members that have no end, and those whose data is wrong.
        self.unclosed = self.corrupt = 0

    def __iter__(self) -> Iterator[list[bytes]]:
        first = next(self._chunks, b"")
        chunks: Iterator[bytes] = chain([first.removeprefix(codecs.BOM_UTF8)], self._chunks)
        rest = b""
        for text in self._inflate(chunks) if first.startswith(_GZIP[:2]) else chunks:
            *lines, rest = (rest + text).split(b"\n")
            # Its end is kept, since a line may follow the zeros that a crash left.
            rest = rest[-_LONGEST_LINE:]
            yield lines
        if rest:
            yield [rest]

    def _inflate(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        member: zlib._Decompress | None = zlib.decompressobj(31)
        for number, (opens, piece) in enumerate(_pieces(chunks)):
            if opens and number:
                self.unclosed += member is not None and not member.eof
                member = zlib.decompressobj(31)
            while piece and member is not None:
                if member.eof:
                    # As from a tool that packs in blocks, whose members begin anywhere in a line.
                    if not (piece := piece.lstrip(b"\0")):
                        break
                    member = zlib.decompressobj(31)
                before = member.copy()
                try:
                    yield member.decompress(piece)
                    piece = member.unused_data
                except zlib.error:
                    yield _until_the_fault(before, piece)
                    self.corrupt += 1
                    member = None
        self.unclosed += member is not None and not member.eof


def _pieces(chunks: Iterator[bytes]) -> Iterator[tuple[bool, bytes]]:
    """Each with whether it opens a member.

    Members are found by looking, because an unfinished one would take the next for its own data,
    and could make plausible lines of it.
    """
    data = b""
    for chunk in chain(chunks, [None]):
        data += chunk or b""
        at, until = 0, len(data) - (0 if chunk is None else _PEEK_BYTES)
        while at < until:
            end = min(at + _PIECE_BYTES, until)
            if (mark := data.find(_GZIP, at + 1, end + len(_GZIP) - 1)) >= 0:
                end = mark
            yield _opens_a_member(data[at : at + _PEEK_BYTES]), data[at:end]
            at = end
        data = data[at:]


def _opens_a_member(data: bytes) -> bool:
    if not data.startswith(_GZIP):
        return False
    try:
        return bool(OPENING.match(zlib.decompressobj(31).decompress(data, 8)))
    except zlib.error:
        return False


def _until_the_fault(member: "zlib._Decompress", piece: bytes) -> bytes:
    """zlib gives nothing of a call that fails."""
    parts = []
    for at in range(len(piece)):
        try:
            parts.append(member.decompress(piece[at : at + 1]))
        except zlib.error:
            break
    return b"".join(parts)
