"""The loop that tends the node's shared GPUs: hear, read NVML, then judge and lend."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from moorage.daemons.node import processes
from moorage.daemons.node.gpus import lender, owners
from moorage.daemons.node.gpus.enforcer import Enforcer
from moorage.daemons.node.gpus.nvml import Nvml, NvmlError, Reading
from moorage.daemons.node.gpus.records import Records, Step, Use
from moorage.daemons.node.gpus.referee import Referee
from moorage.daemons.node.gpus.report import outline, report
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.daemons.node.jobs import Jobs
from moorage.daemons.site import Site
from moorage.errors import MoorageError
from moorage.protocol import gpu as wire
from moorage.protocol.cluster import GpuReport
from moorage.protocol.packets import Peer

log = logging.getLogger(__name__)

_POLL_S = 0.25
# The plugin calls at each step's start, so this only finds steps that began without a daemon.
_IDLE_POLL_S = 10
# Each is a message to the planner, or a file to write.
_REPORT_S = 5
# After a restart, time for the holders of leases to call back before any is granted or ended.
_CALL_BACK_S = 1
# For this much longer, a process is believed that says it held one.
_RECLAIM_S = 30
_MAX_LEASERS = 256


class Service:
    def __init__(self, site: Site, node: str, run_dir: Path, jobs: Jobs) -> None:
        self._site, self._node, self._jobs = site, node, jobs
        self._records, self._nvml = Records(run_dir / "gpus"), Nvml()
        self.enforcer = Enforcer(site, self._nvml, run_dir)
        self._tenants: dict[int, Tenant] = {}
        self._referees: dict[int, Referee] = defaultdict(Referee)
        self.readings: dict[int, Reading] = {}
        self._other_bytes: dict[int, int] = {}
        # By pid, since when it has run and its job. A process that leaves its parent stays known.
        self._owners: dict[int, tuple[int | None, int]] = {}
        # A message counts only from the next reading on, which then shows its effect.
        self._inbox: list[tuple[Tenant, Leaser, wire.FromJob]] = []
        self._woken, self._tended = asyncio.Event(), asyncio.Condition()
        self._rounds, self._all_read_at = 0, -math.inf
        self._tended_at = self._reported_at = self._listed_at = time.monotonic()
        self._calm_until = self._tended_at + _CALL_BACK_S * bool(self._records.steps())
        self._kept: dict[int, Use] = {}
        self.reports: tuple[GpuReport, ...] = ()
        self.fault = ""
        self.changed: Callable[[], None] = lambda: None
        # What the planner last said, while it is connected.
        self._let_go: Collection[int] | None = None
        self._list()

    @property
    def is_calling_back(self) -> bool:
        return self._tended_at < self._calm_until

    async def run(self) -> None:
        while True:
            self._woken.clear()
            again_at = math.inf
            try:
                again_at = await self._tend()
            # A fault here must not take the notices and the flushers with it.
            except Exception as error:
                log.exception("unexpected fault with shared GPUs")
                self.fault = repr(error)
            async with self._tended:
                self._rounds += 1
                self._tended.notify_all()
            wait_s = min(again_at - time.monotonic(), _POLL_S if self._tenants else _IDLE_POLL_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), max(wait_s, 0.001))

    async def next_round(self, promptly: bool = True) -> None:
        """Until NVML has been read afresh."""
        async with self._tended:
            # The round that is under way may have begun too early.
            wanted = self._rounds + 1 + promptly
            while self._rounds < wanted:
                if promptly:
                    self._woken.set()
                await self._tended.wait()

    def step_of(self, stepd: int) -> tuple[Tenant, Step] | None:
        self._list()
        steps = ((t, step) for t in self._tenants.values() for step in t.steps)
        return next((found for found in steps if found[1].stepd == stepd), None)

    def tenant_of(self, peer: Peer) -> Tenant | None:
        self._list()
        tenant = self._tenants.get(self._owners_of([peer.pid]).get(peer.pid, -1))
        return tenant if tenant and tenant.steps[0].uid == peer.uid else None

    def join(self, tenant: Tenant, leaser: Leaser, hello: wire.Hello) -> None:
        if len(tenant.leasers) >= _MAX_LEASERS:
            raise MoorageError(f"more than {_MAX_LEASERS} processes of this job lease")
        leaser.heard_at = leaser.since = time.monotonic()
        earlier = next((each for each in tenant.leasers if each.pid == leaser.pid), None)
        if hello.held_bytes is not None:
            leaser.step_s, leaser.recall = hello.step_s, wire.Recall()
            leaser.send(leaser.recall)
            if earlier:
                leaser.holds, leaser.extra_bytes = earlier.holds, earlier.extra_bytes
            elif leaser.since < self._calm_until + _RECLAIM_S:
                leaser.holds, leaser.held_bytes = True, max(1, hello.held_bytes)
        tenant.leasers = [*(each for each in tenant.leasers if each is not earlier), leaser]

    def hear(self, tenant: Tenant, leaser: Leaser, message: wire.FromJob) -> None:
        if isinstance(message, wire.Steps):
            lender.hear(tenant, leaser, message, time.monotonic())
        else:
            self._inbox.append((tenant, leaser, message))
            self._woken.set()

    def leave(self, tenant: Tenant, leaser: Leaser) -> None:
        leaser.left_at = time.monotonic()
        self.hear(tenant, leaser, wire.Leave())

    def is_lent(self, tenant: Tenant) -> bool:
        """Whether a part of a new tenant's share is still in a neighbour's lease."""
        near = [each for each in self._tenants.values() if each.gpu == tenant.gpu]
        lent = sum(
            max(each.limit_bytes, each.used_bytes) - each.share.size_bytes
            for each in near
            if each.leasers and each is not tenant
        )
        reading, shares = self.readings.get(tenant.gpu), sum(t.share.size_bytes for t in near)
        return reading is not None and lent > max(0, reading.total_bytes - shares)

    @property
    def longest_loan_s(self) -> float:
        terms = self._site.config.gpus
        return lender.MOST_TIMEOUTS * terms.lease_timeout + 2 * terms.grace

    def follow_planner(self, let_go: Collection[int] | None) -> None:
        self._let_go = let_go
        if any(tenant.is_leaving for tenant in self._tenants.values()):
            self._woken.set()

    def holds_exit(self, tenant: Tenant) -> bool:
        is_steered = self._site.config.pairing.mode == "enforce" and self._let_go is not None
        return is_steered and tenant.job not in (self._let_go or ())

    def keep(self, tenant: Tenant) -> None:
        if tenant.use != self._kept.get(tenant.job):
            self._records.keep(tenant.attempt, tenant.use)
            self._kept[tenant.job] = msgspec.structs.replace(tenant.use)

    def _list(self) -> None:
        found, before = self._records.steps(), self._tenants
        self._tenants, self._listed_at = {}, time.monotonic()
        for attempt, steps in sorted(found.items()):
            tenant, share = before.get(attempt[0]), steps[0].share
            assert share
            if tenant is None or tenant.attempt != attempt:
                use = self._records.use(attempt)
                tenant = Tenant(self._node, attempt, steps, share, use, steps[0].gpu or 0)
            tenant.steps = steps
            self._tenants[attempt[0]] = tenant
        for job in before.keys() - self._tenants.keys():
            self.keep(before[job])
            del self._kept[job]
            self._records.sweep(found)

    def _owners_of(self, pids: Collection[int]) -> dict[int, int]:
        begun = {pid: processes.started(pid) for pid in pids}
        fresh = [pid for pid in pids if self._owners.get(pid, (None,))[0] != begun[pid]]
        steps = {job: tenant.steps for job, tenant in self._tenants.items()}
        for pid in fresh:
            self._owners.pop(pid, None)
        self._owners |= {pid: (begun[pid], job) for pid, job in owners.owners(fresh, steps).items()}
        return {pid: self._owners[pid][1] for pid in pids if pid in self._owners}

    async def _read(self, only: set[int] | None) -> None:
        self._all_read_at = self._all_read_at if only else time.monotonic()
        kept = {index: each for index, each in self.readings.items() if only and index not in only}
        try:
            self.readings = kept | await self._nvml.read(only)
            lost = sorted({tenant.gpu for tenant in self._tenants.values()} - self.readings.keys())
            causes = (f"GPU {i}: {self._nvml.faults.get(i, 'NVML has none such')}" for i in lost)
            self.fault = "; ".join(causes)
        except NvmlError as error:
            self.readings, self.fault = {}, str(error)
        pids = {pid for reading in self.readings.values() for pid in reading.used_bytes}
        jobs = self._owners_of(pids)
        self._owners = {pid: self._owners[pid] for pid in jobs}
        self._other_bytes = dict.fromkeys(self.readings, 0)
        on_gpu: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for tenant in self._tenants.values():
            tenant.used = {}
        for index, reading in self.readings.items():
            for pid, size in reading.used_bytes.items():
                if owner := self._tenants.get(jobs.get(pid, -1)):
                    owner.used[pid] = owner.used.get(pid, 0) + size
                    on_gpu[owner.job][index] += size
                else:
                    self._other_bytes[index] += size
        for job, sizes in on_gpu.items():
            self._tenants[job].gpu = max(sizes, key=sizes.__getitem__)

    async def _tend(self) -> float:
        if time.monotonic() > self._listed_at + _POLL_S:
            self._list()
        inbox, self._inbox = self._inbox, []
        for tenant, leaser, message in inbox:
            lender.hear(tenant, leaser, message, time.monotonic())
        if self._tenants:
            # Each GPU takes the driver milliseconds, for which a step is waiting.
            is_soon = inbox and time.monotonic() < self._all_read_at + _POLL_S
            await self._read({tenant.gpu for tenant, _, _ in inbox} if is_soon else None)
        else:
            self.readings, self.fault = {}, ""
            await self._nvml.close()
        now, again_at = time.monotonic(), math.inf
        # After a stall nobody knows for how much of it a job was over.
        elapsed_s, self._tended_at = min(now - self._tended_at, 4 * _POLL_S), now
        by_gpu = defaultdict(list)
        for tenant in self._tenants.values():
            by_gpu[tenant.gpu].append(tenant)
            tenant.is_marked = self._jobs.is_asked(tenant.attempt)
            tenant.use.peak_bytes = max(tenant.use.peak_bytes, tenant.used_bytes)
        for index in self._referees.keys() - by_gpu.keys():
            del self._referees[index]
        for index, tenants in by_gpu.items() if not self.is_calling_back else ():
            again_at = min(again_at, await self._tend_gpu(index, tenants, elapsed_s, now))
        self._report(by_gpu, now)
        return again_at

    async def _tend_gpu(
        self, index: int, tenants: list[Tenant], elapsed_s: float, now: float
    ) -> float:
        config, reading, referee = (
            self._site.config,
            self.readings.get(index),
            self._referees[index],
        )
        capacity = reading.total_bytes - self._other_bytes[index] if reading else None
        claimed = sum(max(tenant.used_bytes, tenant.share.size_bytes) for tenant in tenants)
        encroaches = len(tenants) > 1 and capacity is not None and claimed > capacity

        async def bound(tenant: Tenant) -> None:
            await self.enforcer.bound(tenant, list(self.readings))

        for tenant in tenants:
            lender.note_reading(tenant, now)
            tenant.is_stuck &= bool(tenant.leasers)
            await bound(tenant)
            if reading:
                self.enforcer.watch(tenant, encroaches, elapsed_s, now)
        referee.tend(tenants, config.pairing, now)
        for tenant in (tenant for tenant in tenants if tenant.job in referee.rota.paused):
            tenant.use.paused_s += elapsed_s
            for leaser in (leaser for leaser in tenant.leasers if leaser.want):
                leaser.since = now
        sizes = (reading.total_bytes, self._other_bytes[index]) if reading else None
        paused, timeout_s = referee.rota.paused, config.gpus.lease_timeout
        return await lender.lend(tenants, sizes, paused, timeout_s, now, bound)

    def _report(self, by_gpu: dict[int, list[Tenant]], now: float) -> None:
        fresh = tuple(
            report(i, tenants, self.readings.get(i), self._other_bytes.get(i, 0), self._referees[i])
            for i, tenants in sorted(by_gpu.items())
        )
        if now > self._reported_at + _REPORT_S or outline(fresh) != outline(self.reports):
            self.reports, self._reported_at = fresh, now
            self.changed()
            for tenant in self._tenants.values():
                self.keep(tenant)
