"""Starts and ends the processes that hold jobs' inputs and images in memory."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from moorage.daemons import audit
from moorage.daemons.node.images.source import HOST_ROOT_VARIABLE
from moorage.daemons.node.tiers.orders import Holder
from moorage.daemons.node.tiers.records import Input
from moorage.units import format_count, format_size, printable

# Each is a process. A job may name 16 inputs, and an image.
_MAX_PER_JOB, _MAX_PER_USER = 17, 64
_GRACE_S = 30


@dataclass
class _Held:
    job: int
    wanted: Input
    child: subprocess.Popen[bytes]
    user_bytes: int
    # What the child has said; None while it reads.
    said: str | None = None
    size_bytes: int = 0
    # Equal for holders of the same files.
    identity: int = 0


class Holders:
    def __init__(self) -> None:
        self._held: dict[tuple[int, bytes], _Held] = {}
        self._leaving: list[tuple[float, _Held]] = []

    def start(self, job: int, wanted: Input, user_bytes: int, nodes: Sequence[int]) -> None:
        """One of a user's reads at a time, so that each knows how much of the bound is left."""
        theirs = self._of_user(wanted.uid)
        if (job, wanted.path) in self._held or any(held.said is None for held in theirs):
            return
        leaving = sum(held.wanted.uid == wanted.uid for _, held in self._leaving)
        if os.geteuid() not in (0, wanted.uid) or len(theirs) + leaving >= _MAX_PER_USER:
            return
        if sum(held.job == job for held in theirs) >= _MAX_PER_JOB:
            return
        # A path that is held already most likely costs nothing more.
        again = max((h.size_bytes for h in theirs if h.wanted.path == wanted.path), default=0)
        left = max(0, user_bytes - _bytes_of(theirs) + again)
        program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("hold.py"))]
        place = [os.fsdecode(wanted.path), os.environ.get(HOST_ROOT_VARIABLE, ""), str(left)]
        ids = map(str, (wanted.uid, wanted.gid, *wanted.groups))
        child = subprocess.Popen(
            [*program, *place, " ".join(map(str, nodes)), *ids],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={},
            start_new_session=True,
        )
        assert child.stdout
        os.set_blocking(child.stdout.fileno(), False)
        self._held[job, wanted.path] = _Held(job, wanted, child, user_bytes)

    def tend(self, jobs: Collection[int]) -> None:
        """Hears from those that have finished reading, and ends those of other jobs."""
        for key, held in list(self._held.items()):
            assert held.child.stdin and held.child.stdout
            if held.said is None and (line := held.child.stdout.read()) is not None:
                self._hear(held, line.decode(errors="replace").strip())
            if held.job not in jobs:
                held.child.stdin.close()
                held.child.stdout.close()
                self._leaving.append((time.monotonic() + _GRACE_S, held))
                del self._held[key]
                if held.size_bytes:
                    _record("free-input", "its job has ended", held, bytes=held.size_bytes)
        self._leaving = [(at, held) for at, held in self._leaving if held.child.poll() is None]
        for at, held in self._leaving:
            if time.monotonic() > at:
                held.child.kill()

    def holding(self) -> tuple[Holder, ...]:
        return tuple(
            Holder(held.child.pid, held.wanted.uid, held.wanted.kind, held.job)
            for held in self._held.values()
            if held.size_bytes and held.child.poll() is None
        )

    def sayings(self, job: int, inputs: Iterable[Input]) -> Iterator[str]:
        for wanted in inputs:
            held = self._held.get((job, wanted.path))
            said = held.said if held else "not held: too many others were held or being read"
            path = printable(wanted.path.decode(errors="replace"))
            yield f"{path}: {said or 'it was still being read'}"

    def _of_user(self, uid: int) -> list[_Held]:
        return [held for held in self._held.values() if held.wanted.uid == uid]

    def _hear(self, held: _Held, line: str) -> None:
        error = printable(line[1:]) or "its reader died"
        with contextlib.suppress(ValueError):
            before = _bytes_of(self._of_user(held.wanted.uid))
            count, held.size_bytes, left_out, held.identity = map(int, line.split())
            if _bytes_of(self._of_user(held.wanted.uid)) <= max(before, held.user_bytes):
                held.said = f"{format_size(held.size_bytes)} in {format_count(count, 'file')} held"
                if left_out:
                    held.said += (
                        f"; {left_out:,} left out, as unreadable or beyond the site's bound"
                    )
                facts = {"bytes": held.size_bytes, "files": count}
                _record("hold-input", "its job has started", held, **facts)
                return
            assert held.child.stdin
            held.child.stdin.close()
            held.size_bytes, error = (
                0,
                "with the files that it replaced, it passes the site's bound",
            )
        held.said = f"not held: {error}"
        _record("hold-input", "its job has started", held, error=error)


def _bytes_of(holders: Iterable[_Held]) -> int:
    return sum(size for _, size in {(held.identity, held.size_bytes) for held in holders})


def _record(action: audit.NodeAction, why: str, held: _Held, **facts: int | str) -> None:
    audit.record(
        action,
        why,
        outcome="failed" if "error" in facts else "done",
        fold="error" in facts,
        job=str(held.job),
        uid=held.wanted.uid,
        path=held.wanted.path.decode(errors="replace"),
        **facts,
    )
