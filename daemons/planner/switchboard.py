"""The planner's network thread: node daemons, people's questions and nudges."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from moorage.config import Config, uid_of
from moorage.daemons.planner.pace import Pace
from moorage.daemons.planner.reports import Reports
from moorage.daemons.refusals import RefusalLog
from moorage.errors import MoorageError
from moorage.protocol import cluster, questions
from moorage.protocol.job import Refused, Welcome
from moorage.protocol.link import HANDSHAKE_S, LINK_ERRORS, MAX_HELLO_BYTES, Link
from moorage.protocol.munge import Munge
from moorage.protocol.packets import ProtocolError

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Connections that have proved nothing yet, from one address; a sandbox's nodes share one.
_MAX_STRANGERS = 1024
_MAX_QUESTIONS_PER_USER = 8

Marks = tuple[cluster.Mark, ...]
Images = tuple[cluster.ImageOrder, ...]
# A rehearsal is answered later, so that it keeps nobody else from the desk.
Answerer = Callable[[int, questions.Question], questions.Reply | Future[questions.Reply]]


@dataclass
class _Line:
    link: Link
    wake: asyncio.Event
    # The serial of the last orders that the node carried out.
    obeyed: int = 0


class Switchboard:
    def __init__(self, config: Config, reports: Reports, pace: Pace) -> None:
        self._address = config.planner
        self._munge = Munge(config.cluster.munge_socket)
        self._slurmd_uid = uid_of(config.cluster.slurmd_user)
        self._reports, self._pace = reports, pace
        self.loop = asyncio.new_event_loop()
        self._lines: dict[str, _Line] = {}
        self._orders: dict[str, tuple[int, Marks]] = {}
        self._images: Mapping[str, Images] = {}
        self._let_go: Mapping[str, tuple[int, ...]] = {}
        self._serial = 1
        self._enabled = config.cluster.enabled
        self._obedience = threading.Condition()
        self._strangers: Counter[str] = Counter()
        self._asking: Counter[int] = Counter()
        self._refusals = RefusalLog()
        # One at a time, so that questions cannot crowd slurmctld.
        self._desk = ThreadPoolExecutor(1)

    def start(self, answer: Answerer) -> None:
        self._answer = answer
        host, port = self._address.host, self._address.port
        try:
            self.loop.run_until_complete(self._listen(host, port))
        except OSError as error:
            raise MoorageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def switch(self, enabled: bool) -> None:
        """Tell every node, now or when it connects."""
        if enabled != self._enabled:
            self._enabled = enabled
            self.loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        for line in self._lines.values():
            line.wake.set()

    def announce(self, images: Mapping[str, Images]) -> None:
        """Tell each node which images are coming. Nothing waits for them."""
        before, self._images = self._images, images
        self._wake_changed(before, images)

    def let_go(self, leavers: Mapping[str, tuple[int, ...]]) -> None:
        """Tell each node which of its GPUs' tenants may exit."""
        before, self._let_go = self._let_go, leavers
        self._wake_changed(before, leavers)

    def _wake_changed(self, before: Mapping[str, object], after: Mapping[str, object]) -> None:
        for node in after.keys() | before.keys():
            if after.get(node) != before.get(node) and (line := self._lines.get(node)):
                self.loop.call_soon_threadsafe(line.wake.set)

    def order(self, marks: Mapping[str, Marks], wait_s: float = 0) -> None:
        """Make these each node's marks, and wait at most `wait_s` for the nodes to obey."""
        self._serial += 1
        changed = {
            node: (self._serial, marks.get(node, ()))
            for node in marks.keys() | self._orders.keys()
            if marks.get(node, ()) != self._orders.get(node, (0, ()))[1]
        }
        self._orders = self._orders | changed
        for line in filter(None, map(self._lines.get, changed)):
            self.loop.call_soon_threadsafe(line.wake.set)

        def obeyed() -> bool:
            lines = filter(None, map(self._lines.get, changed))
            return all(line.obeyed >= self._serial for line in lines)

        with self._obedience:
            self._obedience.wait_for(obeyed, wait_s)

    async def _listen(self, host: str, port: int) -> None:
        server = await asyncio.start_server(self._attend, host, port, backlog=_BACKLOG)
        for listener in server.sockets:
            nudges = socket.socket(listener.family, socket.SOCK_DGRAM)
            nudges.bind(listener.getsockname())
            nudges.setblocking(False)
            self.loop.add_reader(nudges, self._nudged, nudges)

    def _nudged(self, nudges: socket.socket) -> None:
        with contextlib.suppress(OSError):
            nudges.recv(1)
            self._pace.nudge()

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer, self._munge)
        address = (writer.get_extra_info("peername") or ("?",))[0]
        try:
            hello = await self._admit(link, address)
            if hello.node is None:
                await self._serve_person(link)
            else:
                await self._serve_node(link, hello.node)
        except* (EOFError, ConnectionError):
            pass
        except* LINK_ERRORS as errors:
            self._refusals.add(address, errors.exceptions[0])
        finally:
            link.close()

    async def _admit(self, link: Link, address: str) -> cluster.Hello:
        self._strangers[address] += 1
        try:
            if self._strangers[address] > _MAX_STRANGERS:
                raise ProtocolError("too many connections")
            async with asyncio.timeout(HANDSHAKE_S):
                await link.greet()
                hello = await link.receive(cluster.HELLO, MAX_HELLO_BYTES)
                if hello.node is not None and link.uid != self._slurmd_uid:
                    reason = f"uid {link.uid} is not SlurmdUser, and cannot report for a node"
                    await link.send(Refused(reason))
                    raise ProtocolError(reason)
                await link.send(Welcome(min(hello.version, cluster.VERSION)))
                return hello
        finally:
            self._strangers -= Counter([address])

    async def _serve_person(self, link: Link) -> None:
        uid = link.uid
        assert uid is not None
        self._asking[uid] += 1
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                question = await link.receive(questions.QUESTION, MAX_HELLO_BYTES)
            if self._asking[uid] > _MAX_QUESTIONS_PER_USER:
                reply = questions.Reply(error="too many of your questions are waiting; try again")
            else:
                reply = await self._reply(uid, question)
            await asyncio.wait_for(link.send(reply), HANDSHAKE_S)
        finally:
            self._asking[uid] -= 1

    async def _reply(self, uid: int, question: questions.Question) -> questions.Reply:
        reply = await self.loop.run_in_executor(self._desk, self._answer, uid, question)
        return await asyncio.wrap_future(reply) if isinstance(reply, Future) else reply

    async def _serve_node(self, link: Link, node: str) -> None:
        if node in self._lines:
            self._lines[node].link.close()
        line = self._lines[node] = _Line(link, asyncio.Event())
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send_orders(line, node))
                tasks.create_task(self._hear_reports(line, node))
        finally:
            if self._lines.get(node) is line:
                del self._lines[node]
                self._reports.disconnect(node)
                log.info("node %s has disconnected", node)

    async def _send_orders(self, line: _Line, node: str) -> None:
        while True:
            line.wake.clear()
            serial, marks = self._orders.get(node, (1, ()))
            images, let_go = self._images.get(node, ()), self._let_go.get(node, ())
            orders = cluster.Orders(time.time(), serial, marks, self._enabled, images, let_go)
            await line.link.send(orders)
            await line.wake.wait()

    async def _hear_reports(self, line: _Line, node: str) -> None:
        while True:
            report = await line.link.receive(cluster.REPORT)
            if self._reports.receive(node, report):
                self._pace.wake()
            with self._obedience:
                line.obeyed = report.obeyed
                self._obedience.notify_all()
