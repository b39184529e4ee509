"""Serve one history: take its orders until it hangs up, and then finish them."""

import contextlib
import mmap
import socket
import threading
from queue import SimpleQueue

import msgspec

from moorage.checkpoint.folder import Folder
from moorage.checkpoint.frames import blocks, movers
from moorage.checkpoint.frames.committer import Committer
from moorage.checkpoint.frames.movers import Appender, Client, Orders
from moorage.checkpoint.pace import Pace
from moorage.protocol import history as wire
from moorage.protocol import packets
from moorage.protocol.packets import ProtocolError


class Service:
    def __init__(
        self,
        sock: socket.socket,
        request: wire.OpenHistory,
        folder: Folder,
        fds: list[int],
        pace: Pace,
    ) -> None:
        """`fds` are the cache and the scratch files."""
        self._sock = sock
        # Through a queue, so that a job that is not listening holds nothing up.
        self._outbox: SimpleQueue[msgspec.Struct | None] = SimpleQueue()
        try:
            cache = memoryview(mmap.mmap(fds[0], request.cache_bytes, prot=mmap.PROT_READ))
        except (IndexError, ValueError) as error:
            raise ProtocolError("a history must send its cache") from error
        self._client = Client(request, folder, cache, fds[1:], pace, self._outbox.put)
        self._to_stage = [Orders() for _ in fds[1:]]
        self._to_append = Orders()
        self._committer = Committer(folder, request, self._outbox.put)

    def run(self) -> bool:
        """False if the last that it wrote failed."""
        appender = Appender(self._client, self._committer)
        with contextlib.ExitStack() as threads:

            def start(thread: threading.Thread) -> None:
                thread.start()
                threads.callback(thread.join)

            start(threading.Thread(target=self._answer))
            threads.callback(self._outbox.put, None)
            threads.callback(self._committer.finish)
            for _ in range(2):
                start(threading.Thread(target=appender.run, args=(self._to_append,)))
                threads.callback(self._to_append.end)
            for orders in self._to_stage:
                arguments = self._client, orders, self._to_append
                start(threading.Thread(target=movers.stage, args=arguments))
                threads.callback(orders.end)
            self._outbox.put(wire.Ready(wire.VERSION))
            with contextlib.suppress(OSError, EOFError, ProtocolError):
                while True:
                    # A job that dies with packets unread shows as a reset, ahead of what it sent.
                    with contextlib.suppress(ConnectionResetError):
                        self._hear(packets.receive(self._sock, wire.TO_FLUSHER)[0])
        return not (appender.has_failed or self._committer.has_failed)

    def _hear(self, message: wire.ToFlusher) -> None:
        match message:
            case wire.Write(cached=cached, staged=staged):
                self._check(message)
                (self._to_stage[staged.level] if cached and staged else self._to_append).put(
                    message
                )
            case wire.Cancel(ticket):
                if any(orders.take_back(ticket) for orders in (*self._to_stage, self._to_append)):
                    self._outbox.put(wire.Cancelled(ticket))
            case wire.Note():
                self._committer.note(message)
            case wire.Hurry():
                self._committer.hurry()

    def _check(self, order: wire.Write) -> None:
        cache_bytes = self._client.request.cache_bytes
        given = [each for each in (order.cached, order.staged and order.staged.extents) if each]
        if (
            not given
            or order.size_bytes > cache_bytes
            or any(sum(n for _, n in each) != blocks.padded(order.size_bytes) for each in given)
            or any(not 0 <= at < at + n <= cache_bytes for at, n in order.cached or [])
            or (order.staged and order.staged.level >= len(self._to_stage))
        ):
            raise ProtocolError("a frame that lies nowhere")

    def _answer(self) -> None:
        while message := self._outbox.get():
            with contextlib.suppress(OSError):
                packets.send(self._sock, message)
