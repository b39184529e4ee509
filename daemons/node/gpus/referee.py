"""Measures how fast one GPU's tenants step, and has them take turns as the policy says."""

import math
from collections.abc import Sequence

from moorage.config import Pairing
from moorage.daemons import audit
from moorage.daemons.node.gpus.tenant import Leaser, Tenant
from moorage.policies.gpus import turns
from moorage.policies.gpus.turns import Part, Rota, Terms
from moorage.units import format_time

# A pace needs this many steps. A phase is drawn out for them, up to this many turns.
_LEAST_STEPS, _LONGEST_TURNS = 3, 10
# Fewer requests say too little of a 95th percentile to end a phase early.
_LEAST_REQUESTS = 20
# A job that has not stepped for a turn, or for this many of its steps, is not waited for.
_IDLE_STEPS = 5
# A job whose steps were too slow to be timed is left alone for this many turns.
_UNTIMED_TURNS = 100


class Referee:
    def __init__(self) -> None:
        self.rota = Rota()
        self.terms = Terms(0, 1)
        # Of the last phase in which each job ran.
        self.paces: dict[int, float] = {}
        self.speeds: dict[tuple[int, int], float] = {}
        # When the last paused job had finished its step. Steps count from then.
        self._settled_at: float | None = None
        self._untimed_until: dict[int, float] = {}

    def tend(self, tenants: Sequence[Tenant], site: Pairing, now: float) -> None:
        rota = self.rota
        budgets = {t.job: each.budget_s for t in tenants for each in t.leasers if each.budget_s}
        self.terms = Terms(site.turn, site.slowdown, budgets)
        pausing = (each for t in tenants if t.job in rota.paused for each in t.leasers)
        if self._settled_at is None and not any(each.holds for each in pausing):
            self._settled_at = now
        running = [t for t in tenants if t.job in rota.running and _counts(rota.members[t.job])]
        paces = self._measure(running, _LEAST_STEPS)
        is_over = now >= rota.until and len(paces) == len(running)
        untimed = {job: until for job, until in self._untimed_until.items() if until > now}
        if now >= max(rota.until, rota.since + _LONGEST_TURNS * site.turn):
            # Or its trial would never end, and those who wait for that would starve.
            is_over, paces = True, self._measure(running, 1)
            slow = (tenant.job for tenant in running if tenant.job not in paces)
            untimed |= dict.fromkeys(slow, now + _UNTIMED_TURNS * site.turn)
        self._untimed_until = untimed
        members: dict[int, Part] = {
            tenant.job: "unmeasured" if tenant.job in untimed else part
            for tenant in tenants
            if site.mode != "off" and (part := _part(tenant, site.turn, now))
        }
        serving = [tenant for tenant in running if tenant.share.infers]
        is_broken = turns.over_budget(rota, self._measure(serving, _LEAST_REQUESTS), self.terms)
        enforces = site.mode == "enforce"
        if members != rota.members or is_over or (is_broken if enforces else rota.paused):
            self._next_phase(tenants, members, paces, enforces, now)

    def _next_phase(
        self,
        tenants: Sequence[Tenant],
        members: turns.Members,
        paces: dict[int, float],
        enforces: bool,
        now: float,
    ) -> None:
        before, jobs = self.rota, {tenant.job for tenant in tenants}
        if enforces:
            self.rota = turns.advance(before, members, paces, now, self.terms)
        else:
            noted = turns.note(before, members, paces)
            verdict: turns.Verdict = "together" if len(members) > 1 else "alone"
            until = now + self.terms.turn_s
            self.rota = Rota(members, frozenset(members), now, until, verdict, noted.paces)
        self._settled_at = None if self.rota.paused else now
        self.paces = {job: pace for job, pace in (self.paces | paces).items() if job in jobs}
        speeds = self.speeds | turns.speeds(self.rota)
        self.speeds = {pair: speed for pair, speed in speeds.items() if jobs.issuperset(pair)}
        for tenant in tenants:
            self._explain(tenant, before)

    def _explain(self, tenant: Tenant, before: Rota) -> None:
        rota = self.rota
        if rota.members.get(tenant.job) != "train" or rota.verdict == before.verdict:
            return
        others = ", ".join(str(job) for job in sorted(rota.members) if job != tenant.job)
        total = turns.summed_speed(rota)
        if rota.verdict == "turns" and total is not None:
            why = "together the jobs gain nothing"
            why += ", or slow inference too much" * bool(rota.having("infer"))
            text = f"this job takes turns of {format_time(self.terms.turn_s)} with job {others}: "
            text += f"{why} (their speeds add up to {total:.2f})"
        elif rota.verdict == "yielding":
            why = "inference is over its latency budget"
            text = f"this job pauses most of the time while job {others} is busy: {why}"
        else:
            return
        tenant.say(text, once=f"{rota.verdict} {others}")
        job, gpu = str(tenant.job), tenant.gpu
        audit.record(
            "take-turns", why, fold=True, job=job, gpu=gpu, beside=others, summed_speed=total
        )

    def _measure(self, tenants: Sequence[Tenant], least: int) -> dict[int, float]:
        since, paces = self._settled_at or math.inf, {}
        for tenant in tenants:
            measure = _latency_s if tenant.share.infers else _interval_s
            each = list(filter(None, (measure(one, since, least) for one in tenant.leasers)))
            if each:
                slowest, summed = max(each), 1 / sum(1 / pace for pace in each)
                paces[tenant.job] = slowest if tenant.share.infers else summed
        return paces


def _counts(part: Part) -> bool:
    return part != "unmeasured"


def _part(tenant: Tenant, turn_s: float, now: float) -> Part | None:
    """None for a job that leaves the GPU idle."""
    if not tenant.leasers:
        return "unmeasured" if tenant.used else None
    if tenant.is_stuck or not any(_is_active(leaser, turn_s, now) for leaser in tenant.leasers):
        return None
    if tenant.share.infers:
        return "infer"
    # A pause on one node would stall the job's other nodes in mid-step.
    return "train" if tenant.steps[0].nodes == 1 and not tenant.is_marked else "unmeasured"


def _is_active(leaser: Leaser, turn_s: float, now: float) -> bool:
    if leaser.want:
        return True
    idle_s = max(turn_s, _IDLE_STEPS * min(leaser.step_s, _LONGEST_TURNS * turn_s))
    return not leaser.lapsed and now < max(leaser.heard_at, leaser.since) + idle_s


def _since(leaser: Leaser, moment: float, field: int) -> list[tuple[int, float, float]]:
    found = []
    for step in reversed(leaser.steps):
        if step[field] < moment:
            break
        found.append(step)
    return found


def _interval_s(leaser: Leaser, since: float, least: int) -> float | None:
    """From one step's end to the next's."""
    steps = _since(leaser, since, 2)
    # The first after a pause refill the caches.
    steps = steps[: max(least + 1, len(steps) * 3 // 4)]
    count, span_s = (steps[0][0] - steps[-1][0], steps[0][2] - steps[-1][2]) if steps else (0, 0)
    return max(span_s / count, 1e-9) if count >= least else None


def _latency_s(leaser: Leaser, since: float, least: int) -> float | None:
    times = sorted(ended - began for _, began, ended in _since(leaser, since, 1))
    return max(times[math.ceil(0.95 * len(times)) - 1], 1e-9) if len(times) >= least else None
