"""Starts each job's flusher, as the job's user and outside the job, within the site's bounds."""

import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from moorage.daemons import audit
from moorage.daemons.node import processes
from moorage.daemons.node.folder import Attempt
from moorage.daemons.site import SWITCHED_OFF, Site
from moorage.errors import MoorageError
from moorage.protocol import packets
from moorage.protocol.cluster import OUTLIVE_JOB_S, Flush
from moorage.protocol.job import Adopt, FlushBehind, flusher_command

log = logging.getLogger(__name__)

# Long enough for a planner that was away to come back and ask.
_KEEP_OUTCOME_S = 3600


class _Record(msgspec.Struct):
    """Kept in a file, so that a restarted daemon knows the flushers of the one before."""

    attempt: Attempt
    uid: int
    pid: int
    started: int | None
    # Whether its job was evicted, so that its pool counts against the memory set aside.
    behind: bool = False
    # As `node.pool` was when it started.
    pool_bytes: int = 0


@dataclass(eq=False)
class _Flusher:
    record: _Record
    # Both are None for an earlier daemon's.
    process: subprocess.Popen[bytes] | None = None
    control: socket.socket | None = None
    orphaned_at: float | None = None

    @property
    def is_serving(self) -> bool:
        return self.control is not None and not self.record.behind

    def flush(self) -> Flush:
        if self.process is None:
            started = processes.started(self.record.pid)
            return "flushing" if started and started == self.record.started else "unknown"
        status = self.process.poll()
        return "flushing" if status is None else "failed" if status else "written"

    def hang_up(self) -> None:
        if self.control:
            self.control.close()
        self.control = None


class Flushers:
    def __init__(self, site: Site, folder: Path) -> None:
        self._site, self._folder = site, folder
        self._flushers: list[_Flusher] = []
        self._outcomes: dict[Attempt, tuple[Flush, float]] = {}
        for path in folder.iterdir():
            try:
                record = msgspec.json.decode(path.read_bytes(), type=_Record)
            except (OSError, msgspec.MsgspecError):
                path.unlink(missing_ok=True)
            else:
                record.pool_bytes = record.pool_bytes or int(site.config.node.pool)
                self._flushers.append(_Flusher(record))
        self._reap()

    @property
    def any_behind(self) -> bool:
        return any(flusher.record.behind for flusher in self._flushers)

    def pools(self, behind: bool) -> tuple[int, ...]:
        return tuple(f.record.pool_bytes for f in self._flushers if f.record.behind == behind)

    def connect(self, attempt: Attempt, peer: packets.Peer) -> socket.socket:
        """A socket to the job's flusher, for a process of the job."""
        self._reap()
        flusher = next((f for f in self._of(attempt) if f.is_serving), None)
        control = (flusher or self._start(attempt, peer)).control
        assert control is not None
        theirs, flushers = packets.pair()
        with flushers:
            try:
                packets.send(control, Adopt(), [flushers.fileno()])
            except OSError:
                theirs.close()
                raise
        return theirs

    def may_flush_behind(self, attempt: Attempt) -> bool:
        """Whether this daemon can pace the job's flusher, and the site has room for its pool.

        The room goes to the oldest flushers, so that it is never promised to two victims at once.
        """
        site = self._site.config.flush_behind
        if site.mode == "off":
            return False
        room = site.memory - sum(self.pools(behind=True))
        serving = [flusher for flusher in self._flushers if flusher.is_serving]
        sums = itertools.accumulate(flusher.record.pool_bytes for flusher in serving)
        promised = [flusher for flusher, taken in zip(serving, sums, strict=True) if taken <= room]
        own = self._of(attempt)
        return bool(own) and all(flusher in promised for flusher in own)

    def flush_of(self, attempt: Attempt) -> Flush:
        return "flushing" if self._of(attempt) else self._outcomes.get(attempt, ("unknown", 0))[0]

    def tend(self, running: set[Attempt], held: set[Attempt]) -> None:
        """Tell the flushers of ended jobs to finish, and end those that do not.

        Those of victims that the planner has `held` are paced, and their time does not run.
        """
        self._reap()
        now = time.monotonic()
        for flusher in self._flushers:
            record = flusher.record
            if record.attempt in held and self.may_flush_behind(record.attempt):
                self._put_behind(flusher)
            if record.behind and record.attempt in held:
                continue
            if flusher.orphaned_at is None and (record.behind or record.attempt not in running):
                flusher.orphaned_at = now
                flusher.hang_up()
            elif flusher.orphaned_at is not None and now - flusher.orphaned_at > OUTLIVE_JOB_S:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(record.pid, signal.SIGKILL)
                    why = "it has outlived its job"
                    _audit("kill-flusher", why, record, after_s=now - flusher.orphaned_at)

    def _of(self, attempt: Attempt) -> list[_Flusher]:
        return [flusher for flusher in self._flushers if flusher.record.attempt == attempt]

    def _put_behind(self, flusher: _Flusher) -> None:
        assert flusher.control is not None
        rate, error = int(self._site.config.flush_behind.rate), None
        try:
            packets.send(flusher.control, FlushBehind(rate))
        except OSError as failure:
            error = failure.strerror
        flusher.record.behind = True
        self._write(flusher.record)
        why = "it flushes behind the hand-over"
        _audit("pace-flusher", why, flusher.record, error, bytes_per_s=rate)

    def _reap(self) -> None:
        now = time.monotonic()
        self._outcomes = {a: o for a, o in self._outcomes.items() if now < o[1] + _KEEP_OUTCOME_S}
        for flusher in list(self._flushers):
            if (outcome := flusher.flush()) != "flushing":
                flusher.hang_up()
                self._flushers.remove(flusher)
                self._outcomes[flusher.record.attempt] = outcome, now
                (self._folder / str(flusher.record.pid)).unlink(missing_ok=True)
                status = flusher.process.returncode if flusher.process else None
                error = "it was killed, or a last save failed" if status else None
                _audit("reap-flusher", "it has ended", flusher.record, error, status=status)

    def _write(self, record: _Record) -> None:
        path = self._folder / str(record.pid)
        try:
            path.write_bytes(msgspec.json.encode(record))
        except OSError as error:
            log.error("cannot write %s: %s", path, error.strerror)

    def _start(self, attempt: Attempt, peer: packets.Peer) -> _Flusher:
        record = _Record(attempt, peer.uid, 0, None, pool_bytes=int(self._site.config.node.pool))
        why = "its job asked for one"
        try:
            self._check_bounds(record)
            process, control = self._spawn(peer, record.pool_bytes)
        except (MoorageError, OSError) as error:
            refused = isinstance(error, MoorageError)
            _audit("start-flusher", why, record, str(error), refused=refused)
            raise
        record.pid, record.started = process.pid, processes.started(process.pid)
        _audit("start-flusher", why, record)
        self._write(record)
        self._flushers.append(_Flusher(record, process, control))
        return self._flushers[-1]

    def _check_bounds(self, fresh: _Record) -> None:
        config = self._site.config
        if not config.cluster.enabled:
            raise MoorageError(SWITCHED_OFF)
        # Victims' pools have memory of their own, so an urgent job never goes without.
        records = [fresh, *(f.record for f in self._flushers if not f.record.behind)]
        if sum(r.pool_bytes for r in records if r.uid == fresh.uid) > config.node.pool_per_user:
            raise MoorageError("your jobs on this node already use the site's pool_per_user")
        if sum(r.pool_bytes for r in records) > config.node.pool_per_node:
            raise MoorageError("the jobs on this node already use the site's pool_per_node")

    def _spawn(
        self, peer: packets.Peer, pool_bytes: int
    ) -> tuple[subprocess.Popen[bytes], socket.socket]:
        credentials = processes.credentials_of(peer.pid)
        if credentials.uid != peer.uid:
            raise MoorageError("the process that asked has gone")
        control, inherited = packets.pair()
        control.setblocking(False)
        with inherited:
            try:
                process = subprocess.Popen(
                    flusher_command(sys.executable, inherited.fileno(), pool_bytes),
                    pass_fds=[inherited.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                    umask=credentials.umask,
                    user=peer.uid,
                    # A daemon that is not root serves only its own user, with its own groups.
                    group=peer.gid if os.geteuid() == 0 else None,
                    extra_groups=credentials.groups if os.geteuid() == 0 else None,
                )
            except OSError:
                control.close()
                raise
        return process, control


def _audit(
    action: audit.NodeAction,
    why: str,
    record: _Record,
    error: str | None = None,
    refused: bool = False,
    **facts: audit.Fact,
) -> None:
    # A job can ask for a flusher, and kill it, as often as it likes.
    audit.record(
        action,
        why,
        outcome="refused" if refused else "failed" if error else "done",
        fold=True,
        job=str(record.attempt[0]),
        restarts=record.attempt[1],
        uid=record.uid,
        pid=record.pid or None,
        pool_bytes=record.pool_bytes,
        error=error,
        **facts,
    )
