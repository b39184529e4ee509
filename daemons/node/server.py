"""The node daemon's Unix socket, which every local user can reach."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import Counter
from pathlib import Path

import msgspec

from moorage.daemons.node.client import Client
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.node.job import LocalJob
from moorage.daemons.node.jobs import Jobs
from moorage.daemons.node.uplink import Uplink
from moorage.daemons.refusals import RefusalLog
from moorage.errors import MoorageError
from moorage.protocol import job as wire
from moorage.protocol import packets
from moorage.protocol.packets import Peer, ProtocolError

log = logging.getLogger(__name__)

_HELLO_S = 5
# Two for each hardware thread of a large node.
_MAX_CONNECTIONS_PER_USER = 1024


class Server:
    def __init__(self, jobs: Jobs, flushers: Flushers, uplink: Uplink) -> None:
        self._jobs, self._flushers, self._uplink = jobs, flushers, uplink
        self._connections: Counter[int] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        self._refusals = RefusalLog()

    async def serve(self, path: Path) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            path.chmod(0o666)
            listener.listen(_MAX_CONNECTIONS_PER_USER)
            listener.setblocking(False)
            while True:
                await _readable(listener)
                try:
                    sock, _ = listener.accept()
                except OSError as error:
                    self._refusals.add("a connection", error)
                    await asyncio.sleep(0.1)
                    continue
                task = asyncio.create_task(self._attend(sock))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _attend(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        peer = packets.peer_of(sock)
        self._connections[peer.uid] += 1
        try:
            if self._connections[peer.uid] > _MAX_CONNECTIONS_PER_USER:
                raise MoorageError("too many connections from your user")
            await self._converse(sock, peer)
        except (EOFError, ConnectionError):
            pass
        except (MoorageError, OSError) as error:
            self._refusals.add(f"uid {peer.uid}", error)
            _send(sock, wire.Refused(str(error)[:500] or "no greeting in time"))
        finally:
            self._connections[peer.uid] -= 1
            sock.close()

    async def _converse(self, sock: socket.socket, peer: Peer) -> None:
        async with asyncio.timeout(_HELLO_S):
            hello = await _receive(sock)
        if not isinstance(hello, wire.Hello) or hello.version < 1:
            raise ProtocolError("a connection must open with a hello")
        found = self._jobs.identify(peer)
        if found is None:
            raise MoorageError("the caller is not in a job of its own that has a --ckpt flag")
        job, step = found
        # A newer library learns here which version to speak.
        welcome = wire.Welcome(min(hello.version, wire.VERSION))
        if hello.role == "flusher":
            with self._flushers.connect(job.attempt, peer) as flusher:
                packets.send(sock, welcome, [flusher.fileno()])
        elif hello.role == "plugin":
            self._uplink.changed()
            packets.send(sock, welcome)
        else:
            packets.send(sock, welcome)
            client = Client(step.id, hello.role == "notices", lambda message: _send(sock, message))
            await self._follow(sock, job, client)

    async def _follow(self, sock: socket.socket, job: LocalJob, client: Client) -> None:
        job.join(client, time.time())
        try:
            while True:
                self._uplink.changed()
                match await _receive(sock):
                    case wire.Progress() as progress:
                        # A time in the future would pass for a checkpoint that never ages.
                        durable_at = progress.durable_at and min(progress.durable_at, time.time())
                        job.hear(client, msgspec.structs.replace(progress, durable_at=durable_at))
                    case wire.Finished():
                        client.finished = True
                    case wire.CommandEnded(status):
                        job.command_ended(client, status, time.time())
                    case _:
                        raise ProtocolError("a second hello")
        finally:
            job.leave(client)
            self._uplink.changed()


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


async def _receive(sock: socket.socket) -> msgspec.Struct:
    await _readable(sock)
    try:
        return packets.receive(sock, wire.FROM_JOB)[0]
    except ConnectionResetError:
        # A client that closed with a notice unread is reported once, ahead of its last messages.
        return packets.receive(sock, wire.FROM_JOB)[0]


def _send(sock: socket.socket, message: msgspec.Struct) -> None:
    """Never waits: a client that does not read misses the message."""
    with contextlib.suppress(OSError):
        packets.send(sock, message)
