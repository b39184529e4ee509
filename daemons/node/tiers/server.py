"""The socket on which a starting task asks for its memory policy (slurm_plugins/spank/tier.c)."""

import asyncio
import os
import re
import socket
from pathlib import Path

from moorage.daemons.node.listener import Listener, groups_of, readable
from moorage.daemons.node.tiers.records import Input
from moorage.daemons.node.tiers.service import Service
from moorage.protocol.packets import Peer, ProtocolError

# The version, the home folder, the working folder and the inputs.
_REQUEST = re.compile(rb"1\0([^\0]*)\0([^\0]*)\0([^\0]*)\0")
_REQUEST_BYTES = 16 << 10
_REQUEST_S = 5


async def serve_tiers(path: Path, service: Service) -> None:
    async def attend(sock: socket.socket, peer: Peer) -> None:
        async with asyncio.timeout(_REQUEST_S):
            await readable(sock)
        if not (request := _REQUEST.fullmatch(sock.recv(_REQUEST_BYTES))):
            raise ProtocolError("not a request for a memory policy")
        if not (step := service.step_of(peer)):
            raise ProtocolError("the caller is not in a job of its own that has --mem-tier")
        chosen = service.allocation(step, peer.pid)
        answer = " ".join(map(str, (chosen.mode, *chosen.nodes))) if chosen else "none"
        home, folder, names = request.groups()
        groups = groups_of(sock)
        sock.send(answer.encode(), socket.MSG_NOSIGNAL)
        # No shell expands the tilde in --mem-input=~/data.
        paths = (
            home + name[1:] if name.startswith(b"~/") else os.path.join(b"/", folder, name)
            for name in filter(None, names.split(b","))
        )
        service.hold(step, (Input(peer.uid, peer.gid, groups, step.kind, each) for each in paths))

    await Listener(attend).serve(path)
