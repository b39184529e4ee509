"""The socket on which any local process learns the site's offload paths, and takes turns on them.

Jobs without a flag leave no record on the node, so a caller is known by its user alone. A device
is only a number here: no path is opened.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections import Counter
from pathlib import Path

from moorage.daemons import audit
from moorage.daemons.node.listener import Listener, receive, receive_hello, send_or_drop
from moorage.daemons.site import Site
from moorage.policies.offload.turns import Lapse, Member, Queue
from moorage.protocol import offload as wire
from moorage.protocol import packets
from moorage.protocol.packets import Peer, ProtocolError

_MAX_DEVICES_PER_USER = 64
# Two processes that only pass the turn back and forth must not keep the daemon busy.
_LEAST_GAP_S = 0.001


class _Device:
    def __init__(self, number: int) -> None:
        self.name = f"{os.major(number)}:{os.minor(number)}"
        self.queue = Queue()
        self.sockets: dict[Member, socket.socket] = {}
        self.users: Counter[int] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def advance(self) -> None:
        moves = self.queue.advance(now := time.monotonic())
        for member, word in moves.words:
            send_or_drop(self.sockets[member], wire.Tell(word))
        if moves.lapse:
            self._record(moves.lapse)
        if self._timer:
            self._timer.cancel()
        if moves.due_at is not None:
            self._timer = asyncio.get_running_loop().call_later(moves.due_at - now, self.advance)

    def _record(self, lapse: Lapse) -> None:
        audit.record(
            "revoke-turn",
            f"uid {lapse.holder.uid} kept another process waiting for a path",
            fold=True,
            uid=lapse.holder.uid,
            pid=lapse.holder.pid,
            device=self.name,
            for_s=lapse.after_s,
            waiter_uid=lapse.waiter.uid,
        )


class Server:
    def __init__(self, site: Site, node: str) -> None:
        self._site, self._node = site, node
        self._mode = site.config.offload.mode
        self._devices: dict[int, _Device] = {}
        self._devices_per_user: Counter[int] = Counter()

    async def serve(self, path: Path) -> None:
        await Listener(self._converse).serve(path)

    def follow_mode(self) -> None:
        """When it has changed, hang up: each process calls again, and hears the new one."""
        before, self._mode = self._mode, self._site.config.offload.mode
        for device in self._devices.values() if before != self._mode else ():
            for sock in device.sockets.values():
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    async def _converse(self, sock: socket.socket, peer: Peer) -> None:
        hello = await receive_hello(sock, wire.FROM_JOB, wire.Hello)
        self.follow_mode()
        paths = tuple(path.replace("%n", self._node) for path in self._site.config.offload.paths)
        gives_turns = self._mode == "enforce"
        welcome = wire.Welcome(min(hello.version, wire.VERSION), gives_turns, paths=paths)
        if hello.device is None:
            packets.send(sock, welcome)
            return
        member = Member(peer.uid, peer.pid, sock.fileno())
        device = self._join(hello.device, member, sock)
        try:
            packets.send(sock, welcome)
            while True:
                message = await receive(sock, wire.FROM_JOB)
                if not (
                    gives_turns
                    and isinstance(message, wire.Say)
                    and device.queue.hear(member, message.word, time.monotonic())
                ):
                    raise ProtocolError("a message about a path that is out of turn")
                device.advance()
                if message.word == "want":
                    await asyncio.sleep(_LEAST_GAP_S)
        finally:
            self._leave(hello.device, member)

    def _join(self, number: int, member: Member, sock: socket.socket) -> _Device:
        device = self._devices.get(number) or _Device(number)
        if not device.users[member.uid]:
            if self._devices_per_user[member.uid] >= _MAX_DEVICES_PER_USER:
                raise ProtocolError(
                    f"your user offloads to {_MAX_DEVICES_PER_USER} devices already"
                )
            self._devices_per_user[member.uid] += 1
            if device.users and self._mode != "off":
                audit.record(
                    "share-path",
                    f"uid {member.uid} offloads to a device that another user does",
                    outcome="done" if self._mode == "enforce" else "observed",
                    fold=True,
                    uid=member.uid,
                    device=device.name,
                    users=len(device.users) + 1,
                )
        self._devices[number] = device
        device.users[member.uid] += 1
        device.sockets[member] = sock
        return device

    def _leave(self, number: int, member: Member) -> None:
        device = self._devices[number]
        device.queue.leave(member, time.monotonic())
        del device.sockets[member]
        device.users -= Counter([member.uid])
        if not device.users[member.uid]:
            self._devices_per_user -= Counter([member.uid])
        if not device.sockets:
            del self._devices[number]
        device.advance()
