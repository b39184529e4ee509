"""The flusher's side of one client: lend it slots, and queue the saves that it fills them with.

Other threads lend and write, so that a slow disk holds a capture up only once the pool is full.
"""

import contextlib
import os
import secrets
import socket
import threading
from queue import SimpleQueue

import msgspec

from moorage.checkpoint import presence
from moorage.checkpoint.attempt import FLUSHER_PREFIX
from moorage.checkpoint.flush import Client, Flush
from moorage.checkpoint.folder import Folder, attempt_path
from moorage.checkpoint.frames.service import Service
from moorage.checkpoint.levels.local import LocalFolder
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Pool
from moorage.protocol import flusher as wire
from moorage.protocol import history, packets
from moorage.protocol.packets import ProtocolError

_OPENING: msgspec.json.Decoder[wire.ToFlusher | history.OpenHistory] = msgspec.json.Decoder(
    wire.ToFlusher | history.OpenHistory
)


def serve(fd: int, pool: Pool, pace: Pace) -> bool:
    """False if the client's last save failed."""
    with socket.socket(fileno=fd) as sock, contextlib.ExitStack() as stack:
        sock.setblocking(True)

        def send(message: msgspec.Struct) -> None:
            with contextlib.suppress(OSError):
                packets.send(sock, message)

        try:
            request, fds = packets.receive(sock, _OPENING, max_fds=2 + history.MOST_LEVELS)
            for received in fds:
                stack.callback(os.close, received)
            if not isinstance(request, wire.Open | history.OpenHistory) or not fds:
                raise ProtocolError("a connection must begin with `open` and a folder")
            newest = wire.VERSION if isinstance(request, wire.Open) else history.VERSION
            if request.version > newest:
                raise ProtocolError(
                    f"the library speaks version {request.version}, this flusher up to {newest}"
                )
            folder = Folder(fds[0], request.umask)
            # From before the first capture, so that a restore cannot miss a save in the pool.
            mark = f"{attempt_path(request.attempt)}/{FLUSHER_PREFIX}{secrets.token_hex(8)}.json"
            stack.callback(folder.remove, mark)
            presence.announce(folder, mark)
            stack.callback(presence.Heartbeat(folder, mark).stop)
            if isinstance(request, history.OpenHistory):
                if not pool.set_aside(request.cache_bytes):
                    raise ProtocolError("the cache does not fit in half of the site's pool")
                stack.callback(pool.set_aside, -request.cache_bytes)
                return Service(sock, request, folder, fds[1:], pace).run()
        except (OSError, EOFError, ProtocolError) as error:
            send(wire.Refused(str(error)[:500]))
            return True
        loan = pool.open_loan(request.pool_bytes)
        local = LocalFolder(Folder(fds[1], 0o077)) if fds[1:] else None
        return _Intake(sock, Client(request, folder, local, pool, loan, pace, send)).run()


class _Intake:
    def __init__(self, sock: socket.socket, client: Client) -> None:
        self._sock, self._client, self._pool, self._loan = sock, client, client.pool, client.loan
        self._queue: SimpleQueue[Flush | None] = SimpleQueue()
        self._unsettled: dict[int, Flush] = {}
        self._filling: Flush | None = None
        self._gone = threading.Event()
        self._said_goodbye = False
        self._last_failed = False

    def run(self) -> bool:
        pool, loan = self._pool, self._loan
        writer, lender = threading.Thread(target=self._write), threading.Thread(target=self._lend)
        writer.start()
        lender.start()
        try:
            opened = wire.Opened(wire.VERSION, pool.size_bytes, loan.chunk_bytes)
            packets.send(self._sock, opened, [pool.fd])
            while True:
                # A job that dies with packets unread shows as one reset, ahead of what it had sent.
                with contextlib.suppress(ConnectionResetError):
                    self._hear(packets.receive(self._sock, wire.TO_FLUSHER)[0])
        except (OSError, EOFError, ProtocolError) as error:
            if self._filling:
                self._filling.end(f"the capture broke off: {error}")
        finally:
            self._gone.set()
            pool.close_loan(loan)
            self._queue.put(None)
            lender.join()
            pool.note_returned(loan, list(loan.lent))
            writer.join()
            # After a crash the last save stays in memory, for the process that takes over.
            if self._said_goodbye:
                pool.forget(loan)
        return not self._last_failed

    def _hear(self, message: wire.ToFlusher) -> None:
        pool, loan = self._pool, self._loan
        match message:
            case wire.Filled(chunks) if self._filling:
                for chunk in chunks:
                    self._filling.add(chunk)
            case wire.Begin() if not self._filling:
                flush = self._filling = Flush(self._client, message)
                self._unsettled[message.sequence] = flush
                pool.want(loan, sum(size for _, size in message.files), capturing=True)
                self._queue.put(flush)
            case wire.End(broken_off) if self._filling:
                self._filling.end(broken_off)
                self._filling = None
                pool.end_capture(loan)
            case wire.Want(size_bytes) if not self._filling:
                pool.want(loan, size_bytes, capturing=False)
            case wire.Returned(offsets):
                pool.note_returned(loan, offsets)
            case wire.Cancel(sequence):
                if doomed := self._unsettled.get(sequence):
                    doomed.cancel()
            case wire.Locate(checksums):
                self._client.send(wire.Located(pool.locate(checksums)))
            case wire.Goodbye():
                self._said_goodbye = True
            case _:
                raise ProtocolError("a message out of turn")

    def _lend(self) -> None:
        while offer := self._pool.next_offer(self._loan):
            self._client.send(offer)

    def _write(self) -> None:
        while flush := self._queue.get():
            outcome = flush.run(self._gone)
            self._last_failed = isinstance(outcome, wire.Failed)
            self._unsettled.pop(flush.which.sequence, None)
            if outcome:
                self._client.send(outcome)
            flush.tidy()
