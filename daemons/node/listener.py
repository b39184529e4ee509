"""Accepts connections on a Unix socket that every local user can reach, within a bound for each."""

import asyncio
import contextlib
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from moorage.daemons.refusals import RefusalLog
from moorage.errors import MoorageError
from moorage.protocol import gpu, job, offload, packets
from moorage.protocol.packets import Message, Peer, ProtocolError

# Two for each hardware thread of a large node.
_MAX_CONNECTIONS_PER_USER = 1024
_SO_PEERGROUPS = 59
# The most that Python's getsockopt reads: 256 groups.
_GROUPS_BYTES = 1024
_HELLO_S = 5

Hello = TypeVar("Hello", job.Hello, gpu.Hello, offload.Hello)


class Listener:
    def __init__(self, converse: Callable[[socket.socket, Peer], Awaitable[None]]) -> None:
        self._converse = converse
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
                await readable(listener)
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
            send_or_drop(sock, job.Refused(str(error)[:500] or "no greeting in time"))
        finally:
            self._connections[peer.uid] -= 1
            sock.close()


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)


async def receive(sock: socket.socket, decoder: msgspec.json.Decoder[Message]) -> Message:
    await readable(sock)
    try:
        return packets.receive(sock, decoder)[0]
    except ConnectionResetError:
        # A client that closed with a message unread is reported once, ahead of its last ones.
        return packets.receive(sock, decoder)[0]


async def receive_hello(
    sock: socket.socket, decoder: msgspec.json.Decoder[Message], kind: type[Hello]
) -> Hello:
    async with asyncio.timeout(_HELLO_S):
        hello = await receive(sock, decoder)
    if not isinstance(hello, kind) or hello.version < 1:
        raise ProtocolError("a connection must open with a hello")
    return hello


def send_or_drop(sock: socket.socket, message: msgspec.Struct) -> None:
    """Never waits: a client that does not read misses the message."""
    with contextlib.suppress(OSError):
        packets.send(sock, message)


def groups_of(sock: socket.socket) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        raw = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _GROUPS_BYTES)
        return tuple(gid for (gid,) in struct.iter_unpack("I", raw))
    return ()
