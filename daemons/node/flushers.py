"""Starts each job's flusher, as the job's user and outside the job, within the site's bounds."""

import logging
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

from moorage import config
from moorage.daemons.node import processes
from moorage.daemons.node.folder import Attempt
from moorage.errors import MoorageError
from moorage.protocol import packets
from moorage.protocol.job import Adopt, flusher_command

log = logging.getLogger(__name__)

# A flusher is outside Slurm's control, so its life after the job is bounded here.
_OUTLIVE_JOB_S = 900


@dataclass
class _Flusher:
    attempt: Attempt
    uid: int
    process: subprocess.Popen[bytes]
    control: socket.socket
    orphaned_at: float | None = None


class Flushers:
    def __init__(self, bounds: config.Node) -> None:
        self._bounds = bounds
        self._flushers: list[_Flusher] = []

    def connect(self, attempt: Attempt, peer: packets.Peer) -> socket.socket:
        """A socket to the job's flusher, for a process of the job."""
        self._reap()
        serving = (f for f in self._flushers if f.attempt == attempt and f.orphaned_at is None)
        flusher = next(serving, None) or self._start(attempt, peer)
        theirs, flushers = packets.pair()
        with flushers:
            try:
                packets.send(flusher.control, Adopt(), [flushers.fileno()])
            except OSError:
                theirs.close()
                raise
        return theirs

    def tend(self, running: set[Attempt]) -> None:
        """Tell the flushers of ended jobs to finish, and end those that do not."""
        self._reap()
        now = time.monotonic()
        for flusher in self._flushers:
            if flusher.orphaned_at is None and flusher.attempt not in running:
                flusher.orphaned_at = now
                flusher.control.close()
            elif flusher.orphaned_at is not None and now - flusher.orphaned_at > _OUTLIVE_JOB_S:
                log.warning("job %d: ending a flusher that is still running", flusher.attempt[0])
                flusher.process.kill()

    def _reap(self) -> None:
        for flusher in [f for f in self._flushers if f.process.poll() is not None]:
            flusher.control.close()
            self._flushers.remove(flusher)

    def _start(self, attempt: Attempt, peer: packets.Peer) -> _Flusher:
        pools = 1 + sum(flusher.uid == peer.uid for flusher in self._flushers)
        if pools * self._bounds.pool > self._bounds.pool_per_user:
            raise MoorageError("your jobs on this node already use the site's pool_per_user")
        if (1 + len(self._flushers)) * self._bounds.pool > self._bounds.pool_per_node:
            raise MoorageError("the jobs on this node already use the site's pool_per_node")
        credentials = processes.credentials_of(peer.pid)
        if credentials.uid != peer.uid:
            raise MoorageError("the process that asked has gone")
        control, inherited = packets.pair()
        control.setblocking(False)
        with inherited:
            try:
                process = subprocess.Popen(
                    flusher_command(sys.executable, inherited.fileno(), self._bounds.pool),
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
        log.info("job %d: started flusher %d as uid %d", attempt[0], process.pid, peer.uid)
        self._flushers.append(_Flusher(attempt, peer.uid, process, control))
        return self._flushers[-1]
