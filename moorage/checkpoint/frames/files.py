"""The files of a history's folder: their names, and appending to them."""

import contextlib
import os
import re
import secrets

import msgspec
import xxhash

from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames import blocks
from moorage.protocol.history import Record

INDEX = re.compile(r"index-(\d{6,})", re.ASCII)
# Its series, which one flusher writes in order, and its number in that.
SEGMENT = re.compile(r"(frames-\d{6,}-[0-9a-f]{8})-(\d{4,})", re.ASCII)
# Space comes back a segment at a time. They grow, so that a long history has few files.
_FIRST_SEGMENT_BYTES, _LAST_SEGMENT_BYTES = 64 << 20, 1 << 30
_TAIL_BYTES = 64 << 10


class Commit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of the index."""

    frames: list[Record] = []
    dropped: list[tuple[int, int]] = []
    void: list[int] = []


def index_name(attempt: int) -> str:
    return f"index-{attempt:06d}"


def rank_name(rank: int) -> str:
    return f"rank-{rank:05d}"


def line_of(value: msgspec.Struct) -> bytes:
    text = msgspec.json.encode(value)
    return b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text)


def text_of(line: bytes) -> bytes | None:
    """None if the line is torn or damaged."""
    sum_, _, text = line.removesuffix(b"\n").partition(b" ")
    return text if xxhash.xxh3_64_hexdigest(text).encode() == sum_ else None


class Index:
    def __init__(self, folder: Folder, attempt: int) -> None:
        self._fd = folder.open(index_name(attempt), os.O_RDWR | os.O_NOFOLLOW)
        # An earlier flusher may have died within a line.
        size = self._end = os.fstat(self._fd).st_size
        while self._end:
            start = max(0, self._end - _TAIL_BYTES)
            found = os.pread(self._fd, self._end - start, start).rfind(b"\n")
            self._end = start + found + 1
            if found >= 0:
                break
        self._is_torn = size != self._end

    def append(self, commit: Commit) -> None:
        """One line and one sync, so that only the last line can ever be torn."""
        if self._is_torn:
            os.ftruncate(self._fd, self._end)
        line, done, self._is_torn = line_of(commit), 0, True
        while done < len(line):
            done += os.pwrite(self._fd, line[done:], self._end + done)
        os.fdatasync(self._fd)
        self._end, self._is_torn = self._end + done, False

    def close(self) -> None:
        os.close(self._fd)


class Segment:
    """Its descriptor lasts as long as anything that is still to be synced refers to it."""

    def __init__(self, folder: Folder, home: str, name: str) -> None:
        self._fd = -1
        self._folder, self._home, self.name = folder, home, name
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        self._fd = blocks.bypass_page_cache(folder.open(f"{home}/{name}", flags))
        self.size_bytes = 0
        self._is_listed = False
        # The kernel reports a failed write-back once, and a later sync then looks fine.
        self.fault: OSError | None = None

    def append(self, views: list[memoryview]) -> None:
        size_bytes = sum(map(len, views))
        try:
            blocks.write(self._fd, [(self.size_bytes, size_bytes)], views)
        except OSError:
            # On a full disk, half a frame would take the room that the index needs for drops.
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self.size_bytes)
            raise
        self.size_bytes += size_bytes

    def sync(self) -> None:
        if self.fault:
            raise self.fault
        try:
            os.fdatasync(self._fd)
            if not self._is_listed:
                self._folder.sync(self._home)
        except OSError as error:
            self.fault = error
            raise
        self._is_listed = True
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def __del__(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._fd)


class Series:
    """The segments that one flusher writes for one history, in the folder at `home`."""

    def __init__(self, folder: Folder, home: str, attempt: int) -> None:
        self._folder, self._home = folder, home
        self._stem = f"frames-{attempt:06d}-{secrets.token_hex(4)}"
        self._count = 0
        self._last: Segment | None = None

    def current(self) -> Segment:
        full_bytes = min(_LAST_SEGMENT_BYTES, _FIRST_SEGMENT_BYTES << self._count // 16)
        if not self._last or self._last.fault or self._last.size_bytes >= full_bytes:
            self._last = Segment(self._folder, self._home, f"{self._stem}-{self._count:04d}")
            self._count += 1
        return self._last
