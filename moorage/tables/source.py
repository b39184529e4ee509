"""Opens a log, gzipped or not, once it is known not to be too large."""

import gzip
import io
import json
import os
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from moorage.errors import BadInputError

MAX_BYTES = 1 << 30
# A row of `sacct --format=ALL` with a long submit line is some tens of kilobytes.
_MAX_LINE = 1 << 22
_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save the sheet as CSV",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat, and give - as the file",
    b"BZh9": "compressed with bzip2; pipe it through bzcat, and give - as the file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat, and give - as the file",
    b"PAR1": "a Parquet file; export it as CSV",
}


class TooLargeError(BadInputError):
    """A reader that has a flag for the limit names it."""


@contextmanager
def open_text(path: str, max_bytes: int) -> Iterator[tuple[IO[str], int]]:
    """Seekable text with plain newlines, and its size in bytes. `-` is standard input."""
    with open_bytes(path, max_bytes) as file, as_text(file, max_bytes) as opened:
        yield opened


@contextmanager
def open_bytes(path: str, max_bytes: int) -> Iterator[IO[bytes]]:
    """Seekable, and still packed."""
    try:
        with ExitStack() as stack:
            file: IO[bytes] = (
                sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            )
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                file, pipe = stack.enter_context(tempfile.TemporaryFile()), file
                file.writelines(_chunks(pipe, max_bytes, ""))
            elif status.st_size > max_bytes:
                raise _too_large(max_bytes, "")
            yield file
    except OSError as error:
        raise BadInputError(error.strerror or str(error)) from None


@contextmanager
def as_text(file: IO[bytes], max_bytes: int) -> Iterator[tuple[IO[str], int]]:
    """What `open_text` gives, of a file from `open_bytes`."""
    try:
        with ExitStack() as stack:
            size_bytes = file.seek(0, os.SEEK_END)
            if _head(file).startswith(_GZIP):
                file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
                # Unpacking is far quicker than parsing, and gzip's own record of the size can lie.
                size_bytes = sum(map(len, _chunks(file, max_bytes, " once decompressed")))
            head = _head(file)
            for magic, what in _OTHER_FORMATS.items():
                if head.startswith(magic):
                    raise BadInputError(f"it is {what}")
            yield io.TextIOWrapper(file, json.detect_encoding(head), errors="replace"), size_bytes
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInputError(f"the gzip data is cut short or damaged ({error})") from None


def lines(
    text: IO[str], size_bytes: int, progress: Callable[[float], None] | None
) -> Iterator[str]:
    """From the start."""
    text.seek(0)
    read = told = 0
    while line := text.readline(_MAX_LINE):
        if len(line) == _MAX_LINE:
            raise BadInputError(f"it has a line of over {_MAX_LINE:,} characters; is it a log?")
        read += len(line)
        if progress and read > told + _CHUNK:
            progress(read / size_bytes)
            told = read
        yield line


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    return head


def _chunks(file: IO[bytes], max_bytes: int, when: str) -> Iterator[bytes]:
    size_bytes = 0
    while chunk := file.read(_CHUNK):
        size_bytes += len(chunk)
        if size_bytes > max_bytes:
            raise _too_large(max_bytes, when)
        yield chunk


def _too_large(max_bytes: int, when: str) -> TooLargeError:
    return TooLargeError(
        f"it is over {max_bytes:,} bytes{when}; export a shorter period or fewer columns"
    )
