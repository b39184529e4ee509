"""A history's end of its flusher. A thread starts it, listens, and replaces one that dies."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from moorage.checkpoint import launch
from moorage.protocol import history as wire
from moorage.protocol import job, packets
from moorage.protocol.flusher import Refused

_RETRY_S, _POLL_S = 1.0, 0.002

Task = Callable[[], None]


class Listener(Protocol):
    def hear(self, message: wire.FromFlusher) -> None: ...

    def hear_end(self, fault: str | None) -> None:
        """The flusher has gone, or with a fault, none could be had."""


class Link:
    def __init__(
        self, request: wire.OpenHistory, fds: list[int], prepare: Callable[[], None]
    ) -> None:
        """`prepare` is called first, in the thread, until it succeeds."""
        self._request, self._fds = request, fds
        self._prepare: Callable[[], None] | None = prepare
        self._sock: socket.socket | None = None
        self.unsent: deque[bytes] = deque()
        # Since a flusher last committed something.
        self._deaths = 0
        self._closing = threading.Event()
        self._daemon_path = os.environ.get(job.SOCKET_VARIABLE)
        self._thread: threading.Thread | None = None

    def start(self, listener: Listener, guarded: Callable[[Task], Task]) -> None:
        work = guarded(lambda: self._work(listener))
        self._thread = threading.Thread(target=work, name="moorage-flusher", daemon=True)
        self._thread.start()

    def send(self, message: msgspec.Struct) -> None:
        """Under the store's lock, so it never blocks, whatever has become of the flusher."""
        self.unsent.append(msgspec.json.encode(message))
        self.drain()

    def drain(self) -> None:
        try:
            while self.unsent and (sock := self._sock):
                sock.send(self.unsent[0], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                self.unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # The listener is about to hear of its end.
            self.unsent.clear()

    def close(self, timeout_s: float) -> bool:
        """Whether the flusher has finished and gone in that time."""
        give_up = time.monotonic() + timeout_s
        self._closing.set()
        while self.unsent and self._sock and time.monotonic() < give_up:
            time.sleep(_POLL_S)
            self.drain()
        self._hang_up()
        if self._thread:
            self._thread.join(max(0, give_up - time.monotonic()))
        return not (self._thread and self._thread.is_alive())

    def _hang_up(self) -> None:
        if sock := self._sock:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_WR)

    def _work(self, listener: Listener) -> None:
        while True:
            try:
                if self._prepare:
                    self._prepare()
                    self._prepare = None
                if self._closing.is_set():
                    return
                self._serve(listener)
                self._deaths += 1
                fault = "the flusher keeps ending" if self._deaths > 2 else None
            except launch.FAULTS as error:
                fault = getattr(error, "strerror", None) or str(error)
            if self._closing.is_set():
                return
            listener.hear_end(fault)
            if fault and self._closing.wait(_RETRY_S):
                return

    def _serve(self, listener: Listener) -> None:
        # A daemon that has failed once is not asked again.
        daemon_path, self._daemon_path = self._daemon_path, None
        # Our own flusher's pool stays untouched, and need only be large enough to admit the cache.
        sock, _, process = launch.reach(self._greet, daemon_path, 4 * self._request.cache_bytes)
        self._daemon_path = None if process else daemon_path
        self._sock = sock
        if self._closing.is_set():
            self._hang_up()
        listener.hear(wire.Ready(wire.VERSION))
        with contextlib.suppress(*launch.FAULTS):
            while True:
                with contextlib.suppress(ConnectionResetError):
                    message, _ = packets.receive(sock, wire.FROM_FLUSHER)
                    if isinstance(message, wire.Durable):
                        self._deaths = 0
                    listener.hear(message)
        self._sock = None
        sock.close()
        if process:
            process.wait()

    def _greet(self, sock: socket.socket) -> None:
        packets.send(sock, self._request, self._fds)
        answer, _ = packets.receive(sock, wire.FROM_FLUSHER)
        if not isinstance(answer, wire.Ready):
            refusal = answer.reason if isinstance(answer, Refused) else "it spoke out of turn"
            raise packets.ProtocolError(refusal)
