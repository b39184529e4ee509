"""Many node daemons in one process: the real protocol and real MUNGE, with made-up jobs.

Run as: simulated_nodes.py moorage.toml jobs.json, where the JSON gives each node its job's id.
SIGUSR1 cuts every connection. Unlike real daemons these do not spread their calls: whenever the
planner listens again, all dial in the same instant.
"""

import asyncio
import contextlib
import json
import random
import resource
import signal
import sys
import time
from pathlib import Path

from moorage import config
from moorage.protocol import cluster
from moorage.protocol.link import LINK_ERRORS, Link

# Far more often than real jobs save.
SAVE_EVERY_S = 30
PROBE_S = 0.02


class Fleet:
    def __init__(self, site: config.Config) -> None:
        self.site = site
        self.links: set[Link] = set()
        self.probe: asyncio.Task[None] | None = None
        self.started_at = time.time()

    def cut(self) -> None:
        for link in self.links:
            link.close()

    async def await_planner(self) -> None:
        async def probe() -> None:
            planner = self.site.planner
            while True:
                with contextlib.suppress(OSError):
                    (await asyncio.open_connection(planner.host, planner.port))[1].close()
                    return
                await asyncio.sleep(PROBE_S)

        if self.probe is None or self.probe.done():
            self.probe = asyncio.create_task(probe())
        await self.probe

    async def serve(self, node: str, job: int) -> None:
        while True:
            await self.await_planner()
            with contextlib.suppress(*LINK_ERRORS):
                link = await cluster.dial(self.site, node)
                self.links.add(link)
                try:
                    await self.converse(link, job)
                finally:
                    self.links.remove(link)
                    link.close()

    async def converse(self, link: Link, job: int) -> None:
        """As a real one: a report at once, one for all orders, and one after each save."""
        obeyed, pause_s = 0, random.uniform(0, SAVE_EVERY_S)
        vitals = cluster.Vitals(
            self.started_at,
            pools=(4 << 30,),
            actions=(("start", "done", 1), ("start-flusher", "done", 1)),
        )
        orders = asyncio.create_task(link.receive(cluster.ORDERS))
        try:
            while True:
                report = cluster.JobReport(job, 0, "library", durable_at=time.time(), save_s=5)
                await link.send(cluster.Report(time.time(), obeyed, (report,), vitals))
                await asyncio.wait([orders], timeout=pause_s)
                if orders.done():
                    obeyed = orders.result().serial
                    orders = asyncio.create_task(link.receive(cluster.ORDERS))
                else:
                    pause_s = SAVE_EVERY_S
        finally:
            if not orders.cancel():
                orders.exception()


async def run(site: config.Config, jobs: dict[str, int]) -> None:
    fleet, loop = Fleet(site), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, fleet.cut)
    tasks = [asyncio.create_task(fleet.serve(node, job)) for node, job in jobs.items()]
    # It ends with whoever started it.
    gone = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    done, _ = await asyncio.wait([gone, *tasks], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(run(config.load(Path(sys.argv[1])), json.loads(Path(sys.argv[2]).read_text())))
