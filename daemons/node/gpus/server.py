"""The socket on which slurmstepd and jobs' processes speak of their share of a GPU."""

import asyncio
import contextlib
import socket
from pathlib import Path

from moorage.daemons.node.gpus import wording
from moorage.daemons.node.gpus.records import Step
from moorage.daemons.node.gpus.service import Service
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.daemons.node.listener import Listener, receive, receive_hello, send_or_drop
from moorage.protocol import gpu as wire
from moorage.protocol import packets
from moorage.protocol.job import Welcome
from moorage.protocol.packets import Peer, ProtocolError

# Both are within what the plugin waits.
_START_S = 12
_HOLD_EXIT_S = 3
_QUIET_ROUNDS = 4
# Each wakes the daemon, which reads NVML.
_LEAST_GAP_S = 0.001


class Server:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def serve(self, path: Path) -> None:
        await Listener(self._converse).serve(path)

    async def _converse(self, sock: socket.socket, peer: Peer) -> None:
        hello = await receive_hello(sock, wire.FROM_JOB, wire.Hello)
        by_stepd = hello.role in ("start", "log")
        if by_stepd and (found := self._service.step_of(peer.pid)):
            await (self._start if hello.role == "start" else self._log)(sock, *found)
        elif by_stepd or not (tenant := self._service.tenant_of(peer)):
            raise ProtocolError("this process is in no job of its user's that has --gpu-mem")
        elif hello.role == "wait":
            await self._wait(sock, tenant)
        else:
            await self._lease(sock, tenant, peer.pid, hello)

    async def _start(self, sock: socket.socket, tenant: Tenant, step: Step) -> None:
        service = self._service
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_S):
                await service.next_round()
                while service.is_calling_back:
                    await service.next_round(promptly=False)
                # Most steps end within this, and the log is spared a line.
                for _ in range(_QUIET_ROUNDS):
                    if service.is_lent(tenant):
                        await service.next_round(promptly=False)
        reading = service.readings.get(tenant.gpu)
        entries = [f"{k}={v}" for k, v in service.enforcer.variables(tenant, reading).items()]
        if step.is_first_node and not tenant.use.greeted:
            tenant.use.greeted = True
            entries.append(f"={wording.greeting(tenant, reading)}")
        if service.is_lent(tenant):
            entries.append("wait")
            tenant.say(
                "a neighbour has a part of that on lease, so this job starts when it is back"
            )
        service.keep(tenant)
        _write(sock, "".join(f"{entry}\0" for entry in entries))

    async def _wait(self, sock: socket.socket, tenant: Tenant) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._service.longest_loan_s):
                while self._service.is_lent(tenant):
                    sock.send(b"wait", socket.MSG_NOSIGNAL)
                    await self._service.next_round(promptly=False)

    async def _log(self, sock: socket.socket, tenant: Tenant, step: Step) -> None:
        service = self._service
        tenant.logs[step.id] = lambda line: _write(sock, line)
        try:
            tenant.flush()
            if not isinstance(await receive(sock, wire.FROM_JOB), wire.Leave):
                raise ProtocolError("not the end of a step")
            is_last = step.is_batch or (step.is_first_node and len(tenant.steps) == 1)
            if is_last and not tenant.is_leaving and (service.readings or tenant.use.peak_bytes):
                tenant.say(wording.summary(tenant, service.readings.get(tenant.gpu)))
            tenant.is_leaving |= step.is_batch
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_EXIT_S):
                    promptly = True
                    while step.is_batch and service.holds_exit(tenant):
                        await service.next_round(promptly)
                        promptly = False
        finally:
            tenant.logs.pop(step.id, None)

    async def _lease(
        self, sock: socket.socket, tenant: Tenant, pid: int, hello: wire.Hello
    ) -> None:
        leaser = Leaser(pid, lambda message: send_or_drop(sock, message))
        packets.send(sock, Welcome(min(hello.version, wire.VERSION)))
        self._service.join(tenant, leaser, hello)
        try:
            while True:
                message = await receive(sock, wire.FROM_JOB)
                if isinstance(message, wire.Hello | wire.Leave):
                    raise ProtocolError("not a message about a lease")
                self._service.hear(tenant, leaser, message)
                await asyncio.sleep(_LEAST_GAP_S)
        finally:
            self._service.leave(tenant, leaser)


def _write(sock: socket.socket, text: str) -> None:
    with contextlib.suppress(OSError):
        sock.send(text.encode(), socket.MSG_NOSIGNAL)
