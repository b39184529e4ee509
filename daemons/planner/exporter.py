"""Serves /metrics on the planner's network thread.

Anyone who can reach the port may ask, so callers are bounded in number, time and size;
prometheus_client's own server gives each a thread for as long as it stays.
"""

import asyncio
import contextlib
import logging
import os
import time

import prometheus_client

from moorage.config import Planner
from moorage.daemons.planner.metrics import REGISTRY

log = logging.getLogger(__name__)

_MAX_CALLERS = 64
_MAX_REQUEST_BYTES = 16 << 10
_REQUEST_S = 5
# A page is served again for this long, so that a flood of scrapes costs the nodes little.
_FRESH_S = 0.1
_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Exporter:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._address: tuple[str, int] | None = None
        self._server: asyncio.Server | None = None
        self._callers: list[asyncio.StreamWriter] = []
        self._page, self._made_at = b"", -_FRESH_S
        self.fault: str | None = None

    def follow(self, site: Planner) -> None:
        """Listen where the site now says. A port that is taken stops nothing else."""
        address = (site.metrics_host, site.metrics_port) if site.metrics_port else None
        if address != self._address or self.fault:
            self._address = address
            asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    async def _listen(self) -> None:
        if self._server:
            self._server.close()
        self._server = fault = None
        if self._address:
            host, port = self._address
            try:
                self._server = await asyncio.start_server(
                    self._attend, host, port, limit=_MAX_REQUEST_BYTES
                )
                log.info("serving metrics on %s:%d", host, port)
            except (OSError, ValueError) as error:
                errno = getattr(error, "errno", None) or 0
                cause = os.strerror(errno) if errno > 0 else error
                fault = f"cannot serve metrics on {host}:{port}: {cause}"
                if fault != self.fault:
                    log.error("%s", fault)
        self.fault = fault

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._callers.append(writer)
        if len(self._callers) > _MAX_CALLERS:
            # The oldest, so that idle callers cannot keep Prometheus out.
            self._callers.pop(0).transport.abort()
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_REQUEST_S):
                    writer.write(self._respond(await reader.readuntil(b"\r\n\r\n")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            writer.transport.abort()
            if writer in self._callers:
                self._callers.remove(writer)

    def _respond(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        if method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed", b"Only GET is served.\n"
        elif rest.partition(b" ")[0].partition(b"?")[0] != b"/metrics":
            status, body = "404 Not Found", b"The metrics are at /metrics.\n"
        else:
            if time.monotonic() > self._made_at + _FRESH_S:
                self._page = prometheus_client.generate_latest(REGISTRY)
                self._made_at = time.monotonic()
            status, body = "200 OK", self._page
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: {_TEXT}\r\nContent-Length: {len(body)}\r\n"
            "Connection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)
