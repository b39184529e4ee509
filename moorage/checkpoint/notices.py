"""The line to the node daemon: notices in, progress out.

A thread does all the I/O, so a daemon that is dead or stuck costs the job nothing.
"""

import contextlib
import select
import socket
import threading
import time
from collections import deque

import msgspec

from moorage.checkpoint.forks import keep_from_children
from moorage.protocol import job, packets
from moorage.protocol.job import Notice, Progress

_RECONNECT_S = 0.5
# A refusal is seldom lifted soon, and costs the daemon a log line.
_REFUSED_S = 2.0
_ANSWER_S = 5.0
# All that a stuck daemon can add to the end of a job.
_FAREWELL_S = 0.5


class NoticeLine:
    """With no path it never connects, and never has a notice."""

    def __init__(self, path: str | None) -> None:
        self._notice: Notice | None = None
        self._changed = threading.Condition()
        self._progress = Progress()
        # Bounded, since the newest Progress says everything.
        self._outbox: deque[Progress] = deque(maxlen=16)
        self._closing = threading.Event()
        self._finished = False
        self._thread: threading.Thread | None = None
        if path:
            self._bell, self._ringer = socket.socketpair()
            self._ringer.setblocking(False)
            self._thread = threading.Thread(
                target=self._run, args=(path,), name="moorage-notices", daemon=True
            )
            self._thread.start()

    @property
    def notice(self) -> Notice | None:
        """The notice that stands. It outlives the connection, but not its lease."""
        notice = self._notice
        return notice if notice and time.time() < notice.expires_at else None

    def wait_for_change(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait(timeout_s)

    def report(self, **changes: float | bool | None) -> None:
        with self._changed:
            before, self._progress = (
                self._progress,
                msgspec.structs.replace(self._progress, **changes),
            )
            if self._progress == before:
                return
            self._outbox.append(self._progress)
        self._ring()

    def close(self, *, finished: bool) -> None:
        self._finished = finished
        self._closing.set()
        self._ring()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_FAREWELL_S)

    def _ring(self) -> None:
        if self._thread:
            with contextlib.suppress(OSError):
                self._ringer.send(b"!", socket.MSG_NOSIGNAL)

    def _run(self, path: str) -> None:
        with self._bell, self._ringer:
            while True:
                # A daemon that has just come back still gets to hear that the job finished.
                last_try = self._closing.is_set()
                pause_s = _RECONNECT_S
                with (
                    contextlib.suppress(OSError, EOFError, packets.ProtocolError),
                    keep_from_children(packets.connect(path, _ANSWER_S)) as sock,
                ):
                    packets.send(sock, job.Hello(job.VERSION, "notices"))
                    if isinstance(packets.receive(sock, job.TO_JOB)[0], job.Welcome):
                        self._converse(sock)
                        return
                    pause_s = _REFUSED_S
                if last_try:
                    return
                self._closing.wait(pause_s)

    def _converse(self, sock: socket.socket) -> None:
        """Returns when the line is closed from this end."""
        with self._changed:
            self._outbox.clear()
            self._outbox.append(self._progress)
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        poller.register(self._bell, select.POLLIN)
        while True:
            closing = self._closing.is_set()
            while self._outbox:
                packets.send(sock, self._outbox.popleft())
            if closing:
                break
            for fd, _ in poller.poll():
                if fd == sock.fileno():
                    self._hear(sock)
                else:
                    self._bell.recv(4096)
        if self._finished:
            packets.send(sock, job.Finished())
        # Closing with packets unread would show the daemon a reset ahead of our last words.
        sock.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            while sock.recv(packets.MAX_PACKET_BYTES):
                pass

    def _hear(self, sock: socket.socket) -> None:
        message, _ = packets.receive(sock, job.TO_JOB)
        if isinstance(message, Notice | job.Withdrawn):
            with self._changed:
                self._notice = message if isinstance(message, Notice) else None
                self._changed.notify_all()
