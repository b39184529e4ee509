"""What the node daemon says to jobs' processes, on its socket."""

import logging
import socket
import time
from pathlib import Path

import msgspec

from moorage.daemons.node.client import Client
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.node.job import LocalJob
from moorage.daemons.node.jobs import Jobs
from moorage.daemons.node.listener import Listener, receive, receive_hello, send_or_drop
from moorage.daemons.node.uplink import Uplink
from moorage.errors import MoorageError
from moorage.protocol import job as wire
from moorage.protocol import packets
from moorage.protocol.packets import Peer, ProtocolError

log = logging.getLogger(__name__)


class Server:
    def __init__(self, jobs: Jobs, flushers: Flushers, uplink: Uplink) -> None:
        self._jobs, self._flushers, self._uplink = jobs, flushers, uplink

    async def serve(self, path: Path) -> None:
        await Listener(self._converse).serve(path)

    async def _converse(self, sock: socket.socket, peer: Peer) -> None:
        hello = await receive_hello(sock, wire.FROM_JOB, wire.Hello)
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
            client = Client(
                step.id, hello.role == "notices", lambda message: send_or_drop(sock, message)
            )
            await self._follow(sock, job, client)

    async def _follow(self, sock: socket.socket, job: LocalJob, client: Client) -> None:
        job.join(client, time.time())
        try:
            while True:
                self._uplink.changed()
                match await receive(sock, wire.FROM_JOB):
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
