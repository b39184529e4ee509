"""Keeps a device's queue for one user's processes, in a thread of one of them."""

import contextlib
import os
import select
import socket
import threading
import time

from moorage.checkpoint.forks import keep_from_children
from moorage.policies.offload.turns import Member, Queue
from moorage.protocol import offload as wire
from moorage.protocol import packets
from moorage.protocol.packets import ProtocolError

_BACKLOG = 1024


class Host:
    def __init__(self, address: str) -> None:
        """Raises OSError if the address is taken."""
        self._listener = keep_from_children(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._queue = Queue()
        self._guests: dict[int, tuple[socket.socket, Member]] = {}
        self._poll = select.poll()
        try:
            self._listener.bind(address)
            self._listener.listen(_BACKLOG)
            self._listener.setblocking(False)
            threading.Thread(target=self._serve, name="moorage-turns-host", daemon=True).start()
        except (OSError, RuntimeError) as error:
            self._listener.close()
            raise OSError(error) from None

    def close(self) -> None:
        """The guests then choose another host."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        self._poll.register(self._listener, select.POLLIN)
        # Out of descriptors, it leaves the hosting to another.
        with contextlib.suppress(OSError), self._listener:
            while self._attend():
                pass
        for sock, _ in self._guests.values():
            sock.close()

    def _attend(self) -> bool:
        moves = self._queue.advance(now := time.monotonic())
        for member, word in moves.words:
            with contextlib.suppress(OSError):
                packets.send(self._guests[member.fd][0], wire.Tell(word))
        timeout_ms = None if moves.due_at is None else max(0, moves.due_at - now) * 1000
        for fd, events in self._poll.poll(timeout_ms):
            if fd in self._guests:
                self._hear(fd)
            elif events & select.POLLHUP:
                return False
            else:
                self._admit()
        return True

    def _admit(self) -> None:
        sock = keep_from_children(self._listener.accept()[0])
        peer = packets.peer_of(sock)
        if peer.uid != os.geteuid():
            sock.close()
            return
        sock.setblocking(False)
        self._guests[sock.fileno()] = sock, Member(peer.uid, peer.pid, sock.fileno())
        self._poll.register(sock, select.POLLIN)

    def _hear(self, fd: int) -> None:
        sock, member = self._guests[fd]
        with contextlib.suppress(OSError, EOFError, ProtocolError):
            message = packets.receive(sock, wire.FROM_JOB)[0]
            if isinstance(message, wire.Hello):
                packets.send(sock, wire.Welcome(wire.VERSION, gives_turns=True))
                return
            if self._queue.hear(member, message.word, time.monotonic()):
                return
        self._queue.leave(member, time.monotonic())
        self._poll.unregister(fd)
        del self._guests[fd]
        sock.close()
