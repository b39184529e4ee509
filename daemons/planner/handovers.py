"""The hand-over: reserve the nodes, let the victims save, evict them, see the urgent job start.

Each stage is saved before its actions are taken, and can be taken again, so a restarted planner
goes on where the last one stopped.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from moorage.daemons.planner import explain
from moorage.daemons.planner.evictions import Evictions, needs_renewal
from moorage.daemons.planner.state import Handover, Journal, Victim
from moorage.daemons.planner.survey import Survey
from moorage.policies.clearing import SAVE, Clearing
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.shapes import shapes
from moorage.policies.usability import usable_nodes, why_blocked
from moorage.slurm.actions import RESERVATION_PREFIX, Actions, reservation_for
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_time

# After this many hand-overs that did not start it, a job is left to Slurm.
MAX_FAILED_HANDOVERS = 3
# Slurm's full scheduling pass runs once a minute by default.
_START_WITHIN_S = 75
_CLEAR_WITHIN_S = 900
_CHECK_EVERY_S = 3
# Room for a new plan, and for saves whose time has not been measured.
_REPLAN_S = 30


class Handovers:
    def __init__(
        self,
        journal: Journal,
        queries: Queries,
        actions: Actions,
        evictions: Evictions,
        look: Callable[[], Survey],
        lease_s: float,
    ) -> None:
        self._journal, self._queries, self._actions = journal, queries, actions
        self._evictions, self._look, self._lease_s = evictions, look, lease_s
        self._all = journal.state.handovers

    def victims(self) -> set[str]:
        return {job for handover in self._all.values() for job in handover.victims}

    def remove_strays(self) -> None:
        """Undo the reservations of a planner whose memory is lost."""
        for reservation in self._queries.reservations():
            job = reservation.name.removeprefix(RESERVATION_PREFIX)
            if job != reservation.name and job.isdecimal() and job not in self._all:
                self._all[job] = Handover(job, 0, (), "closing", 0, 0, 0)

    def begin(self, survey: Survey, job: Job, demand: Demand, planned: Clearing) -> None:
        deadline = survey.deadline_of(job)
        handover = self._all[job.id] = Handover(
            job.id,
            job.restarts,
            planned.nodes,
            "reserving",
            deadline,
            0,
            survey.now + self._lease_s,
        )
        self._journal.save()
        name = reservation_for(job.id)
        self._actions.reserve(name, planned.nodes, job.uid, self._lease_s)
        self._actions.attach(job.id, name)

        # Jobs may have started on the nodes before the reservation took hold; none can now.
        machine, survey = self._machine_without(name), self._look()
        exact = replace(demand, required=frozenset(planned.nodes), max_nodes=len(planned.nodes))
        clearing = survey.clear(exact, machine, deadline)
        fresh = survey.jobs.get(job.id)
        if fresh is None or fresh.state != "PENDING":
            self._finish(handover, fresh)
        elif not isinstance(clearing, Clearing):
            self._close(handover, "its nodes were taken while they were being reserved")
        else:
            spared = [j for j in planned.spared if j in survey.jobs and j not in clearing.victims]
            self._mark_victims(survey, handover, replace(clearing, spared=tuple(spared)))
            self.advance(survey, handover)

    def advance(self, survey: Survey, handover: Handover) -> None:
        job = survey.jobs.get(handover.job)
        if handover.stage == "closing":
            self._close(handover)
        elif job is None or job.state != "PENDING" or job.restarts != handover.restarts:
            self._finish(handover, job)
        elif handover.stage == "reserving":
            self._close(handover, "its reservation was interrupted")
        elif survey.now > handover.expires_at or job.reservation != reservation_for(job.id):
            self._close(handover, "its reservation ran out or was taken away")
        elif obstacle := why_blocked(job, survey.now) or _escaped_victim(survey, handover):
            self._close(handover, obstacle)
        elif self._renew(survey, handover):
            if survey.now > handover.deadline:
                self._journal.record(job.id, "its deadline has passed; the hand-over goes on")
            if handover.stage == "starting":
                self._await_start(survey, handover, job)
            elif survey.now >= handover.cutoff or not self._someone_is_saving(handover):
                self._evict(survey, handover, job)

    def _mark_victims(self, survey: Survey, handover: Handover, clearing: Clearing) -> None:
        # However far the deadline, those who have saved do not idle for longer than the site's cap.
        longest_s = max(survey.config.saves.max_time, clearing.seconds)
        handover.cutoff = survey.now + min(survey.budget_s(handover.deadline), longest_s)
        handover.stage = "saving"
        self._journal.record(handover.job, f"plan: {explain.plan(clearing)}")
        cause = _cause(handover)
        for victim, action in clearing.victims.items():
            job = survey.jobs[victim]
            handover.victims[victim] = Victim(job.restarts, action)
            self._evictions.open(
                survey, job, "preemption", cause, handover.cutoff, save=action == SAVE
            )
            told = f"asked to save by {format_clock(handover.cutoff)}"
            how = told if action == SAVE else "not asked to save"
            why = explain.choice(survey, clearing, victim)
            self._journal.record(victim, f"chosen as a victim {cause}, and {how}: {why}")
        self._evictions.publish()

    def _someone_is_saving(self, handover: Handover) -> bool:
        return any(
            victim.action == SAVE and self._evictions.is_saving(job)
            for job, victim in handover.victims.items()
        )

    def _renew(self, survey: Survey, handover: Handover) -> bool:
        if needs_renewal(handover.expires_at, self._lease_s, survey.now):
            try:
                self._actions.renew(reservation_for(handover.job), self._lease_s)
            except SlurmError as error:
                self._close(handover, f"its reservation could not be renewed ({error})")
                return False
            handover.expires_at = survey.now + self._lease_s
        return True

    def _evict(self, survey: Survey, handover: Handover, job: Job) -> None:
        victims = [v for v, each in handover.victims.items() if survey.attempt(v, each.restarts)]
        if victims:
            if obstacle := _lost_nodes(survey, handover, *self._read_again(job)):
                self._close(handover, obstacle)
                return
            handover.stage = "evicting"
            for victim in victims:
                # It may have been marked first for another urgent job.
                survey.state.evictions[victim].cause = _cause(handover)
            self._evictions.bid_farewell(survey, victims)
            # The last moment at which a cancelled urgent job costs nobody anything.
            survey = self._look()
            fresh = survey.jobs.get(job.id)
            if fresh is None or fresh.state != "PENDING":
                self._finish(handover, fresh)
                return
            self._evictions.evict(survey, victims)
            self._evictions.observe(self._look())
        handover.stage = "starting"
        handover.evicted_at = handover.busy_at = survey.now
        self._evictions.publish()

    def _await_start(self, survey: Survey, handover: Handover, job: Job) -> None:
        leaving = [
            other
            for other in survey.jobs.values()
            if other.state == "COMPLETING" and not other.nodes.isdisjoint(handover.nodes)
        ]
        if leaving and survey.now < handover.evicted_at + _CLEAR_WITHIN_S:
            handover.busy_at = survey.now
        # These checks query Slurm, and a hand-over is normally over before the first.
        if survey.now - max(handover.evicted_at, handover.checked_at) < _CHECK_EVERY_S:
            return
        handover.checked_at = survey.now
        stuck = [other.id for other in leaving if survey.is_stuck(other)]
        demand, machine = self._read_again(job)
        if lost := _lost_nodes(survey, handover, demand, machine):
            self._close(handover, lost)
        elif stuck and _must_go_elsewhere(survey, handover, demand, machine):
            self._close(handover, f"job {stuck[0]} is stuck completing on its nodes")
        elif survey.now > handover.busy_at + _START_WITHIN_S:
            # The cause is unknown, so more victims would probably be wasted too.
            self._journal.history(job).failed_handovers = MAX_FAILED_HANDOVERS
            self._close(handover, f"Slurm did not start it on the freed nodes ({job.reason})")

    def _finish(self, handover: Handover, job: Job | None) -> None:
        job = job or self._queries.job(handover.job)
        if job and job.started_at and job.nodes:
            spare_s = handover.deadline - job.started_at
            margin = f"{format_time(abs(spare_s))} {'before' if spare_s >= 0 else 'after'}"
            nodes = hostlist(job.nodes)
            self._journal.record(handover.job, f"started on {nodes}, {margin} its deadline")
        else:
            self._journal.record(handover.job, "left the queue; no more is done for it")
        self._close(handover)

    def _close(self, handover: Handover, why: str | None = None) -> None:
        if why:
            self._journal.record(handover.job, f"hand-over undone: {why}")
            history = self._journal.state.jobs.get(handover.job)
            if history and handover.stage in ("evicting", "starting") and handover.victims:
                history.failed_handovers += 1
        handover.stage, handover.victims = "closing", {}
        self._journal.save()
        # It may have ended, or never have been attached.
        with contextlib.suppress(SlurmError):
            self._actions.attach(handover.job, "")
        self._actions.unreserve(reservation_for(handover.job))
        del self._all[handover.job]

    def _read_again(self, job: Job) -> tuple[Demand, Machine]:
        return self._queries.demand(job), self._machine_without(reservation_for(job.id))

    def _machine_without(self, reservation: str) -> Machine:
        machine = self._queries.machine()
        others = tuple(each for each in machine.reservations if each.name != reservation)
        return replace(machine, reservations=others)


def _lost_nodes(survey: Survey, handover: Handover, demand: Demand, machine: Machine) -> str | None:
    """What has changed since planning, so that these nodes would not start the job."""
    reserved = set(handover.nodes)
    losses = [
        reserved - {node.name for node in usable_nodes(shape, partition, machine, survey.now)}
        for partition in filter(None, map(machine.partitions.get, demand.partitions))
        for shape in shapes(replace(demand, waits_for_boot=True), partition)
        if shape.nodes == len(reserved) and shape.required <= reserved
    ]
    if not losses:
        return "its request has changed"
    lost = min(losses, key=len)
    return f"it can no longer use {hostlist(lost)}" if lost else None


def _must_go_elsewhere(
    survey: Survey, handover: Handover, demand: Demand, machine: Machine
) -> bool:
    other = survey.clear(demand, machine, handover.deadline)
    if not isinstance(other, Clearing):
        return False
    # More victims are a last resort, taken while they still have the time to save.
    last_moment = survey.budget_s(handover.deadline) <= other.seconds + _REPLAN_S
    return last_moment or not other.victims or survey.now > handover.busy_at


def _escaped_victim(survey: Survey, handover: Handover) -> str | None:
    for victim, each in handover.victims.items():
        if job := survey.attempt(victim, each.restarts):
            eviction = survey.state.evictions.get(victim)
            if eviction is None:
                return f"the notice to job {victim} ran out"
            if not eviction.cancel and not job.requeueable:
                return f"job {victim} can no longer be requeued"
    return None


def _cause(handover: Handover) -> str:
    return f"for urgent job {handover.job}"
