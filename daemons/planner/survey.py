"""Puts Slurm's state, the nodes' reports and the planner's memory together for the policies."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from moorage.config import Config
from moorage.daemons.planner.gpus.layout import narrowed
from moorage.daemons.planner.reports import Reports
from moorage.daemons.planner.state import State
from moorage.policies import rights
from moorage.policies.clearing import Clearing, Shortfall, clear
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.pricing import Price, Standing, price
from moorage.slurm.queries import Settings

# slurmd waits at least 5 s for a job that ignores TERM, whatever KillWait is, and then takes up to
# 3 s more to see it gone.
_MIN_KILL_WAIT_S = 5
_KILL_POLL_S = 3
# The queue is read about four times between a cutoff and the requeue, at 40 us a job, and while it
# is long the backfill scheduler keeps slurmctld from answering for 2 s at a time.
_JOBS_PER_LAG_S = 2500
# However short the deadline, a better plan is worth this long.
_LEAST_PLAN_S = 2


@dataclass(frozen=True)
class Survey:
    """The cluster at one moment."""

    config: Config
    settings: Settings
    jobs: Mapping[str, Job]
    reports: Reports
    state: State
    now: float

    @property
    def clearing_s(self) -> float:
        """The longest it takes from the victims' cutoff to the urgent job's start."""
        kill_s = max(self.settings.kill_wait_s, _MIN_KILL_WAIT_S) + _KILL_POLL_S
        return len(self.jobs) // _JOBS_PER_LAG_S + kill_s + self.config.preemption.launch_time

    def budget_s(self, deadline: float) -> int:
        """The time that victims have for saving."""
        return max(0, math.floor(deadline - self.clearing_s - self.now))

    def deadline_of(self, job: Job) -> float:
        return (job.eligible_at or self.now) + (job.request.urgent_s or 0)

    def attempt(self, job_id: str, restarts: int) -> Job | None:
        """The job, if that attempt of it is still on its nodes and not yet being stopped."""
        job = self.jobs.get(job_id)
        running = job and job.restarts == restarts and job.state not in ("PENDING", "COMPLETING")
        return job if running else None

    def standing(self, job: Job) -> Standing:
        reported = self.reports.checkpointing(job.parts, job.restarts)
        history = self.state.jobs.get(job.id)
        remembered_s = history.save_s if history else None
        captured_s = history.capture_s if history and reported.save_s is None else None
        return Standing(
            askable=reported.ask is not None,
            durable_at=reported.durable_at,
            save_s=remembered_s if reported.save_s is None else reported.save_s,
            misses=history.misses if history else 0,
            capture_s=captured_s if reported.capture_s is None else reported.capture_s,
            flushes_behind=reported.may_flush_behind and self.config.flush_behind.mode == "enforce",
        )

    def price(self, job: Job) -> Price:
        return price(job, self.standing(job), self.config.saves.terms(), self.now)

    def observed_price(self, job: Job) -> Price | None:
        """What flushing behind would make of its price, where the site only observes that."""
        may = self.reports.checkpointing(job.parts, job.restarts).may_flush_behind
        if self.config.flush_behind.mode != "observe" or not (may and job.requeueable):
            return None
        standing = replace(self.standing(job), flushes_behind=True)
        return price(job, standing, self.config.saves.terms(), self.now)

    def why_protected(self, job: Job, waiting_since: float | None = None) -> str | None:
        """A job that started ahead of a waiting urgent job has no minimum run time against it."""
        if job.id in self._rightly_urgent:
            return "it is urgent itself"
        history = self.state.jobs.get(job.id)
        evictions = history.evictions if history else 0
        rule = self.config.victims.rule()
        if waiting_since is not None and (job.started_at or 0) > waiting_since:
            rule = replace(rule, min_run_s=0)
        return rights.why_protected(job, evictions, rule, self.now)

    def urgent_rules(self) -> list[rights.UrgentRule]:
        """Unless Slurm enforces them, anyone can claim any account or QOS."""
        return [
            urgent.rule()
            for urgent in self.config.urgent
            if (urgent.accounts is None or self.settings.enforces_accounts)
            and (urgent.qos is None or self.settings.enforces_qos)
        ]

    def why_not_urgent(self, job: Job, nodes: int) -> str | None:
        return rights.why_not_urgent(job, nodes, self._urgent_nodes[job.uid], self.urgent_rules())

    def is_stuck(self, job: Job) -> bool:
        """Still completing long after it ended, as when its epilog hangs."""
        return job.state == "COMPLETING" and self.now > (job.ends_at or self.now) + self.clearing_s

    def nodes_allowed(self, job: Job) -> int:
        return rights.most_nodes(job, self.urgent_rules()) - self._urgent_nodes[job.uid]

    def placed_jobs(self) -> list[Job]:
        """Those that hold nodes, and are not about to let them go."""
        held = (job for job in self.jobs.values() if job.nodes)
        return [job for job in held if job.state != "COMPLETING" or self.is_stuck(job)]

    def clear(
        self,
        demand: Demand,
        machine: Machine,
        deadline: float,
        *,
        reserved: bool = False,
        whole_curve: bool = False,
    ) -> Clearing | Shortfall:
        site, jobs, budget_s = self.config.preemption, self.placed_jobs(), self.budget_s(deadline)
        # Planning comes out of the time for saving, and nothing is renewed meanwhile.
        allowed_s = min(site.plan_time, site.lease / 4, max(_LEAST_PLAN_S, budget_s / 10))
        until = time.monotonic() + allowed_s
        if not reserved:
            # Its saves must still fit once the nodes have been chosen and reserved.
            budget_s -= math.floor(min(allowed_s + 1, budget_s / 20))
        demand = replace(demand, waits_for_boot=self.now + self.settings.boot_s <= deadline)
        prices = {
            job.id: self._discounted(job, self.price(job))
            for job in jobs
            if self.why_protected(job, demand.waiting_since) is None
        }
        losses = {job: min(p.kill_loss, p.save_loss or p.kill_loss) for job, p in prices.items()}
        machine = narrowed(machine, demand, jobs, losses, self.reports.gpus(), self.config)
        return clear(
            *(demand, machine, jobs, prices, budget_s, self.now),
            clearing_s=self.clearing_s,
            delay_price=site.delay_price,
            whole_curve=whole_curve,
            left_s=lambda: until - time.monotonic(),
        )

    @cached_property
    def busy_nodes(self) -> frozenset[str]:
        return frozenset(
            n for job in self.jobs.values() for part in job.parts.values() for n in part
        )

    @property
    def ignores_rules(self) -> bool:
        return len(self.urgent_rules()) < len(self.config.urgent)

    @cached_property
    def _rightly_urgent(self) -> set[str]:
        return rights.rightly_urgent(self.jobs.values(), self.urgent_rules())

    @cached_property
    def _urgent_nodes(self) -> Counter[int]:
        """For each user, what their urgent jobs hold or are being given."""
        held: Counter[int] = Counter()
        for job in self.jobs.values():
            if job.id in self._rightly_urgent:
                held[job.uid] += len(job.nodes)
            elif job.state == "PENDING" and (handover := self.state.handovers.get(job.id)):
                held[job.uid] += len(handover.nodes)
        return held

    def _discounted(self, job: Job, full: Price) -> Price:
        """A job that has exited, or is leaving for another urgent job, costs nothing more."""
        eviction = self.state.evictions.get(job.id)
        if eviction is None or not (eviction.reason == "preemption" or eviction.has_exited):
            return full
        if not eviction.awaits_answer:
            return replace(full, kill_loss=0, save_s=None, save_loss=None)
        return replace(full, save_loss=0)
