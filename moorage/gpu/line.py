"""A process's connection to the node daemon, which a thread listens on and keeps up."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from moorage.checkpoint.forks import keep_from_children
from moorage.protocol import gpu as wire
from moorage.protocol import packets
from moorage.protocol.job import Refused

_REDIAL_S = 0.25
_ANSWER_S = 5


class Line(threading.Thread):
    def __init__(
        self,
        path: str,
        hello: Callable[[], wire.Hello],
        hear: Callable[[wire.ToJob | None], float],
        lost: Callable[[], None],
    ) -> None:
        super().__init__(name="moorage-lease", daemon=True)
        self._path, self._hello, self._hear, self._lost = path, hello, hear, lost
        self._sock: socket.socket | None = None
        self.refusal = ""

    @property
    def is_up(self) -> bool:
        return self._sock is not None

    def send(self, message: msgspec.Struct) -> None:
        """Never waits, since a step may be waiting for the caller."""
        if sock := self._sock:
            try:
                packets.send(sock, message)
            except OSError:
                # The thread then dials again, so that the two ends agree.
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def run(self) -> None:
        while True:
            try:
                with keep_from_children(packets.connect(self._path, _ANSWER_S)) as sock:
                    self._converse(sock)
            except (OSError, EOFError, packets.ProtocolError):
                pass
            finally:
                self._sock = None
                self._lost()
            time.sleep(_ANSWER_S if self.refusal else _REDIAL_S)

    def _converse(self, sock: socket.socket) -> None:
        packets.send(sock, self._hello())
        message: wire.ToJob | None = packets.receive(sock, wire.TO_JOB)[0]
        self.refusal = message.reason if isinstance(message, Refused) else ""
        if self.refusal:
            return
        sock.setblocking(False)
        self._sock, poller = sock, select.poll()
        poller.register(sock, select.POLLIN)
        while True:
            is_ready = poller.poll(1000 * self._hear(message))
            message = packets.receive(sock, wire.TO_JOB)[0] if is_ready else None
