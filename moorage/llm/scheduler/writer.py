"""Appends a record's lines from a thread, so that no disk can stall or stop the engine."""

import atexit
import contextlib
import fcntl
import gzip
import os
import threading
from collections import deque
from pathlib import Path

import msgspec

from moorage.errors import BadInputError
from moorage.llm.record import Gap, Line, Run
from moorage.llm.scheduler.support import log

_FLUSH_S = 1.0
# Half an hour of a quick server's steps, in 20 MB.
_MOST_LINES = 100_000
_CLOSE_S = 5.0


class Writer:
    def __init__(self, path: Path, run: Run) -> None:
        try:
            self.path, self._fd = _open(_tagged(path, f"dp{run.engine}") if run.engine else path)
            self._append(self._fresh_line() + _encode([run]))
        except OSError as error:
            raise BadInputError(f"{path}: cannot write the record: {error.strerror}") from None
        self._lines: deque[Line] = deque()
        # Each count has one thread that changes it.
        self._refused = self._refused_seen = self._lost = 0
        self._closing, self._due = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="moorage-record", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def write(self, line: Line) -> None:
        if len(self._lines) < _MOST_LINES:
            self._lines.append(line)
        else:
            self._refused += 1

    def hurry(self) -> None:
        self._due.set()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing.set()
        self._due.set()
        self._thread.join(_CLOSE_S)

    def _work(self) -> None:
        while not self._closing.is_set():
            self._due.wait(_FLUSH_S)
            self._due.clear()
            self._flush()
        self._flush()
        os.close(self._fd)

    def _flush(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        before = [Gap(self._lost)] if self._lost else []
        refused = self._refused - self._refused_seen
        self._refused_seen += refused
        after = [Gap(refused)] if refused else []
        try:
            self._append(_encode([*before, *lines, *after]))
            self._lost = 0
        except OSError as error:
            if not self._lost:
                log.error("moorage: %s: the record loses lines: %s", self.path, error.strerror)
            self._lost += len(lines) + refused

    def _append(self, text: bytes) -> None:
        """All or nothing, and as a whole gzip member, so that the file can always be read."""
        if not text:
            return
        rest = memoryview(gzip.compress(text, 6) if self.path.suffix == ".gz" else text)
        size_bytes = os.fstat(self._fd).st_size
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, size_bytes)
            raise

    def _fresh_line(self) -> bytes:
        """A node that crashed may have left half a line."""
        size_bytes = os.fstat(self._fd).st_size
        if not size_bytes or self.path.suffix == ".gz":
            return b""
        return b"" if os.pread(self._fd, 1, size_bytes - 1) == b"\n" else b"\n"


def _encode(lines: list[Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def _open(path: Path) -> tuple[Path, int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        other = _tagged(path, f"{os.uname().nodename.partition('.')[0]}-{os.getpid()}")
        log.warning("moorage: another server is writing to %s; this one uses %s", path, other)
        return _open(other)
    except OSError:
        # Lustre may be mounted without locks.
        pass
    return path, fd


def _tagged(path: Path, tag: str) -> Path:
    packed = ".gz" if path.suffix == ".gz" else ""
    plain = Path(path.name.removesuffix(packed))
    return path.with_name(f"{plain.stem}.{tag}{plain.suffix}{packed}")
