"""The placer as the node daemon sees it: a child that takes orders and is started again if it dies.

It is a process of its own so that nothing it does can delay a notice, and nodes with one tier never
load what it needs.
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable

import msgspec

from moorage.daemons.node.tiers.orders import Findings, Orders

log = logging.getLogger(__name__)

_RESTART_S, _SILENCE_S = 5, 120
_MAX_LINE_BYTES = 16 << 20


class Child:
    def __init__(self, hear: Callable[[Findings], None]) -> None:
        self._hear = hear
        self._orders: Orders | None = None
        self._changed = asyncio.Event()
        self.fault = ""

    def order(self, orders: Orders | None) -> None:
        """None ends it."""
        if orders != self._orders:
            self._orders = orders
            self._changed.set()

    async def run(self) -> None:
        while True:
            while self._orders is None:
                self.fault = ""
                self._changed.clear()
                await self._changed.wait()
            try:
                cause = f"it ended with status {await self._run_once()}"
            except OSError as error:
                cause = str(error)
            if self._orders is not None:
                self.fault = f"the placer failed, and is started again: {cause}"
                log.error("%s", self.fault)
                await asyncio.sleep(_RESTART_S)

    async def _run_once(self) -> int:
        placer = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-m", "moorage.daemons.node.tiers.placer"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd="/",
            # Nothing that it computes gains from numpy's threads.
            env={"OPENBLAS_NUM_THREADS": "1"},
            limit=_MAX_LINE_BYTES,
        )
        assert placer.stdin and placer.stdout
        telling = asyncio.create_task(self._tell(placer.stdin))
        try:
            while (line := await self._next_line(placer)).endswith(b"\n"):
                findings = msgspec.json.decode(line, type=Findings)
                self.fault = findings.fault
                self._hear(findings)
        finally:
            telling.cancel()
            placer.stdin.close()
        return await placer.wait()

    async def _next_line(self, placer: asyncio.subprocess.Process) -> bytes:
        """A job's memory can block whoever looks at it, as on a file system that hangs."""
        assert placer.stdout
        while True:
            was_busy = self._is_busy()
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(placer.stdout.readline(), _SILENCE_S)
            if was_busy and self._is_busy() and placer.returncode is None:
                self.fault = "the placer hangs"
                placer.kill()

    def _is_busy(self) -> bool:
        return bool(self._orders and self._orders.steps)

    async def _tell(self, pipe: asyncio.StreamWriter) -> None:
        try:
            while self._orders is not None:
                self._changed.clear()
                pipe.write(msgspec.json.encode(self._orders) + b"\n")
                await pipe.drain()
                await self._changed.wait()
        except ConnectionError:
            pass
        pipe.close()
