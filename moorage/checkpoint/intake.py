"""The flusher's side of one client: grant room in the pool, and queue what comes back filled.

A second thread does the writing, so that a slow disk holds a capture up only once the pool is full.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue

import msgspec

from moorage.checkpoint import presence
from moorage.checkpoint.attempt import FLUSHER_PREFIX
from moorage.checkpoint.flush import Flush
from moorage.checkpoint.folder import SHARD_FILE, Folder, attempt_path
from moorage.checkpoint.pace import Pace
from moorage.checkpoint.pool import Pool, slot_bytes_for
from moorage.protocol import packets
from moorage.protocol.flusher import (
    TO_FLUSHER,
    VERSION,
    Begin,
    Filled,
    Grant,
    Open,
    Opened,
    Refused,
)

# Enough that the job never waits for a round trip; few, so that a stopped job starves no other.
_GRANTS_AHEAD = 3


def serve(fd: int, pool: Pool, pace: Pace) -> None:
    with socket.socket(fileno=fd) as sock, contextlib.ExitStack() as stack:
        sock.setblocking(True)
        try:
            request, fds = packets.receive(sock, TO_FLUSHER, max_fds=1)
            for received in fds:
                stack.callback(os.close, received)
            if not isinstance(request, Open) or not fds:
                raise packets.ProtocolError("a connection must begin with `open` and a folder")
            if request.version > VERSION:
                raise packets.ProtocolError(
                    f"the library speaks version {request.version}, this flusher up to {VERSION}"
                )
            folder = Folder(fds[0], request.umask)
            # From before the first capture, so that a restore cannot miss a save in the pool.
            mark = f"{attempt_path(request.attempt)}/{FLUSHER_PREFIX}{secrets.token_hex(8)}.json"
            stack.callback(folder.remove, mark)
            presence.announce(folder, mark)
            stack.callback(presence.Heartbeat(folder, mark).stop)
            packets.send(sock, Opened(VERSION, pool.size_bytes), [pool.fd])
        except (OSError, EOFError, packets.ProtocolError) as error:
            with contextlib.suppress(OSError):
                packets.send(sock, Refused(str(error)[:500]))
            return
        _Intake(sock, pool, pace, folder, request).run()


class _Intake:
    def __init__(
        self, sock: socket.socket, pool: Pool, pace: Pace, folder: Folder, client: Open
    ) -> None:
        self._pace = pace
        self._sock, self._pool, self._folder, self._client = sock, pool, folder, client
        share_bytes = min(client.pool_bytes or pool.size_bytes, pool.size_bytes)
        self._chunk_bytes = min(pool.slot_bytes, slot_bytes_for(share_bytes))
        self._most_slots = max(1, share_bytes // self._chunk_bytes)
        self._flushes: SimpleQueue[Flush | None] = SimpleQueue()
        self._gone = threading.Event()

    def run(self) -> None:
        writer = threading.Thread(target=self._write)
        writer.start()
        try:
            with contextlib.suppress(OSError, EOFError, packets.ProtocolError):
                while isinstance(begin := self._receive(), Begin):
                    self._take_in(begin)
        finally:
            self._gone.set()
            self._flushes.put(None)
            writer.join()
            self._pool.forget(id(self))

    def _write(self) -> None:
        while flush := self._flushes.get():
            if outcome := flush.run(self._gone):
                self._send(outcome)
            flush.tidy()

    def _take_in(self, begin: Begin) -> None:
        if not all(SHARD_FILE.fullmatch(name) for name, _ in begin.files):
            raise packets.ProtocolError("a save names a file that is no shard")
        flush = Flush(self._folder, self._pool, self._client, begin, self._chunk_bytes, self._pace)
        self._flushes.put(flush)
        wanted = deque(self._chunks(begin))
        granted: dict[int, Grant] = {}
        try:
            while wanted or granted:
                while wanted and len(granted) < _GRANTS_AHEAD:
                    # Waiting with grants out could deadlock: their slots return through us.
                    offset = self._pool.take(
                        id(self), wanted[0][2], self._most_slots, wait=not granted
                    )
                    if offset is None:
                        break
                    granted[offset] = Grant(*wanted.popleft(), offset)
                    self._send(granted[offset])
                filled = self._receive()
                if not isinstance(filled, Filled) or filled.pool_offset not in granted:
                    raise packets.ProtocolError("a message out of turn")
                flush.add(granted.pop(filled.pool_offset))
        except BaseException as error:
            flush.end(f"the capture broke off: {error}")
            for offset in granted:
                self._pool.give_back(offset)
            raise
        flush.end()

    def _chunks(self, begin: Begin) -> Iterator[tuple[int, int, int]]:
        for part, size in enumerate([*(size for _, size in begin.files), begin.contents_bytes]):
            for start in range(0, size, self._chunk_bytes):
                yield part, start, min(self._chunk_bytes, size - start)

    def _receive(self) -> Open | Begin | Filled:
        while True:
            # A job that dies with packets unread shows as one reset, ahead of what it had sent.
            with contextlib.suppress(ConnectionResetError):
                return packets.receive(self._sock, TO_FLUSHER)[0]

    def _send(self, message: msgspec.Struct) -> None:
        with contextlib.suppress(OSError):
            packets.send(self._sock, message)
