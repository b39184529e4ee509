"""The socket on which a starting task asks for its image (slurm_plugins/sif/image.c).

It sends `1 SIZE MTIME_NS PATH`. It is sent `.` each second while its image makes progress, and then
the copy's path, or nothing.
"""

import asyncio
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path

from moorage.daemons.node.images.source import User
from moorage.daemons.node.images.stager import Stager
from moorage.daemons.node.listener import Listener, groups_of, readable
from moorage.protocol.packets import Peer, ProtocolError

_REQUEST = re.compile(rb"1 (\d{1,19}) (-?\d{1,19}) (/[^\0]*)")
_REQUEST_BYTES = 4200
_REQUEST_S = 5
_TICK_S = 1
# The task then runs its image where it lies, and the copy goes on for later ones.
_LONGEST_WAIT_S = 60


async def serve_images(
    path: Path, stager: Stager, hold: Callable[[Peer, User, bytes], None]
) -> None:
    """`hold` is told of each copy that a task is given."""

    async def attend(sock: socket.socket, peer: Peer) -> None:
        async with asyncio.timeout(_REQUEST_S):
            await readable(sock)
        if not (request := _REQUEST.fullmatch(sock.recv(_REQUEST_BYTES))):
            raise ProtocolError("not a request for an image")
        user = User(peer.uid, peer.gid, groups_of(sock))
        if not (staging := stager.stage(user, request[3], "a task starts")):
            return
        told_bytes, give_up = -1, time.monotonic() + _LONGEST_WAIT_S
        while not staging.outcome.done():
            if time.monotonic() > give_up:
                return
            if staging.read_bytes != told_bytes:
                told_bytes = staging.read_bytes
                sock.send(b".", socket.MSG_NOSIGNAL)
            await asyncio.wait([staging.outcome], timeout=_TICK_S)
        copy = staging.outcome.result()
        if copy and (copy.size_bytes, copy.modified_ns) == (int(request[1]), int(request[2])):
            sock.send(bytes(copy.path), socket.MSG_NOSIGNAL)
            hold(peer, user, bytes(copy.path))

    await Listener(attend).serve(path)
