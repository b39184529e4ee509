"""The node daemon's connection to the planner: reports go up, orders come down."""

import asyncio
import contextlib
import logging
import random
import time
from pathlib import Path

import msgspec

from moorage.daemons import audit
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.node.gpus.service import Service as Gpus
from moorage.daemons.node.images.stager import Stager
from moorage.daemons.node.jobs import Jobs
from moorage.daemons.node.tiers.service import Service
from moorage.daemons.site import Site
from moorage.protocol import cluster
from moorage.protocol.link import LINK_ERRORS, Link

log = logging.getLogger(__name__)

# A restarted planner waits a little longer than this before it prices anything.
_MAX_REDIAL_S = 2
# Under a notice every moment counts; otherwise a job that saves often must not flood the planner.
_URGENT_GAP_S = 0.005
_CALM_GAP_S = 0.5


class Uplink:
    def __init__(
        self,
        site: Site,
        node: str,
        jobs: Jobs,
        flushers: Flushers,
        stager: Stager,
        tiers: Service,
        gpus: Gpus,
        off: Path,
    ) -> None:
        """`off` exists while the planner's last word was "off", so that a restart keeps to it."""
        self._site, self._node, self._jobs, self._flushers = site, node, jobs, flushers
        self._stager, self._off, self._started_at = stager, off, time.time()
        self._tiers, self._gpus = tiers, gpus
        site.follow_planner(not off.exists())
        self._changed = asyncio.Event()
        self._ordered = asyncio.Event()
        self._obeyed = 0

    def changed(self) -> None:
        self._changed.set()

    async def next_orders(self, timeout_s: float) -> None:
        """Wait, at most that long, for orders to arrive."""
        self._ordered.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ordered.wait(), timeout_s)

    async def run(self) -> None:
        delay_s, last_fault = 0.1, None
        while True:
            try:
                with contextlib.closing(await cluster.dial(self._site.config, self._node)) as link:
                    log.info("connected to the planner")
                    delay_s, last_fault, self._obeyed = 0.1, None, 0
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(self._report(link))
                        tasks.create_task(self._listen(link))
            except* LINK_ERRORS as errors:
                if (fault := repr(errors.exceptions[0])) != last_fault:
                    log.warning("no planner: %s", fault)
                last_fault = fault
            self._gpus.follow_planner(None)
            # Jittered, so that a whole cluster does not dial at once.
            await asyncio.sleep(delay_s * random.uniform(0.5, 1))
            delay_s = min(2 * delay_s, _MAX_REDIAL_S)

    async def _report(self, link: Link) -> None:
        sent = None
        while True:
            self._changed.clear()
            jobs, vitals = self._jobs.reports(), self._vitals()
            state = (self._obeyed, jobs, vitals, self._tiers.reports(), self._gpus.reports)
            if state != sent:
                await link.send(cluster.Report(time.time(), *state))
                sent = state
                if self._jobs.marked or self._obeyed != state[0]:
                    await asyncio.sleep(_URGENT_GAP_S)
                else:
                    await self.next_orders(_CALM_GAP_S)
            await self._changed.wait()

    async def _listen(self, link: Link) -> None:
        while True:
            orders = await link.receive(cluster.ORDERS)
            shift_s = time.time() - orders.sent_at
            self._follow_switch(orders.enabled)
            self._jobs.obey([_shifted(mark, shift_s) for mark in orders.marks])
            self._stager.prepare(orders.images)
            self._gpus.follow_planner(orders.let_go)
            self._obeyed = orders.serial
            self._ordered.set()
            self.changed()

    def _follow_switch(self, enabled: bool) -> None:
        self._site.follow_planner(enabled)
        try:
            if enabled:
                self._off.unlink(missing_ok=True)
            else:
                self._off.touch(0o600)
        except OSError as error:
            log.error("cannot write %s: %s", self._off, error.strerror)

    def _vitals(self) -> cluster.Vitals:
        return cluster.Vitals(
            started_at=self._started_at,
            enabled=self._site.written.cluster.enabled,
            config_fault=self._site.fault or "",
            needs_restart=self._site.needs_restart,
            audit_fault=audit.trail.fault or "",
            pools=self._flushers.pools(behind=False),
            pools_behind=self._flushers.pools(behind=True),
            actions=tuple((*kind, count) for kind, count in audit.trail.counts().items()),
            tier_fault=self._tiers.placer.fault,
            gpu_fault=self._gpus.fault,
        )


def _shifted(mark: cluster.Mark, shift_s: float) -> cluster.Mark:
    return msgspec.structs.replace(
        mark, deadline=mark.deadline + shift_s, expires_at=mark.expires_at + shift_s
    )
