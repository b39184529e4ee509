"""The hand-over: reserve the nodes, let the victims save, evict them, see the urgent job start.

Each stage is saved before its actions are taken, and can be taken again, so a restarted planner
goes on where the last one stopped.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from moorage.daemons.planner import explain
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.evictions import Evictions, needs_renewal
from moorage.daemons.planner.setbacks import (
    START_WITHIN_S,
    cheaper_elsewhere,
    escaped_job,
    is_crowded_out,
    lost_nodes,
    must_go_elsewhere,
    no_longer_allowed,
    on_nodes,
    still_awaited,
)
from moorage.daemons.planner.state import Awaited, Handover, Journal, Victim
from moorage.daemons.planner.survey import Survey
from moorage.daemons.site import SWITCHED_OFF, Site
from moorage.policies.clearing import SAVE, Clearing
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.usability import why_blocked
from moorage.slurm.actions import RESERVATION_PREFIX, reservation_for
from moorage.slurm.commands import SlurmError
from moorage.slurm.queries import Queries
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_time

# After this many hand-overs that did not start it, a job is left to Slurm.
MAX_FAILED_HANDOVERS = 3
_CLEAR_WITHIN_S = 900
_CHECK_EVERY_S = 3
# For planning again after a wait, so that the saves still fit.
_NOTICE_MARGIN_S = 5


class Handovers:
    def __init__(
        self,
        journal: Journal,
        queries: Queries,
        changes: Changes,
        evictions: Evictions,
        look: Callable[[], Survey],
        site: Site,
    ) -> None:
        self._journal, self._queries, self._changes = journal, queries, changes
        self._evictions, self._look, self._site = evictions, look, site
        self._all = journal.state.handovers

    @property
    def _lease_s(self) -> float:
        return self._site.config.preemption.lease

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
        facts = explain.plan_facts(survey, job, planned)
        self._changes.reserve(job, planned.nodes, self._lease_s, explain.urgency(job), facts)
        try:
            self._changes.attach(job.id)
        except SlurmError:
            # Slurm may have started it by itself meanwhile.
            fresh = self._queries.job(job.id)
            if fresh and fresh.state == "PENDING":
                raise
            self._finish(handover, fresh)
            return
        self._take_up(handover, demand, planned)

    def give_way(self, handover: Handover) -> None:
        self._close(handover, "an urgent job with an earlier deadline needs its nodes")

    def review(self, survey: Survey, handover: Handover) -> None:
        """Undo it if the configuration, which is new, would not have let it begin."""
        job = survey.jobs.get(handover.job)
        if job is None or job.state != "PENDING" or handover.stage == "closing":
            return
        if not survey.config.cluster.enabled:
            why: str | None = SWITCHED_OFF
        else:
            # Once its victims have paid, it had better start.
            why = None if handover.stage == "starting" else no_longer_allowed(survey, handover, job)
        if why:
            # This is not the job's failure.
            handover.victims = {}
            self._close(handover, why)

    def _move(self, survey: Survey, handover: Handover, demand: Demand, planned: Clearing) -> None:
        handover.nodes, handover.stage = planned.nodes, "reserving"
        self._journal.record(handover.job, "other nodes now cost less, so its reservation is moved")
        self._journal.save()
        self._changes.move(handover.job, planned.nodes, self._lease_s)
        handover.expires_at = survey.now + self._lease_s
        self._take_up(handover, demand, planned)

    def _take_up(self, handover: Handover, demand: Demand, planned: Clearing) -> None:
        if demand.max_switches and planned.switches > demand.max_switches:
            # Slurm would keep it off the freed nodes for minutes.
            self._changes.allow_switches(handover.job, planned.switches)
            self._journal.record(
                handover.job, f"--switches is raised to {planned.switches}, to be on time"
            )
        handover.gap = planned.gap
        # Jobs may have started on the nodes before the reservation took hold; none can now.
        self._choose_victims(handover, demand, planned.spared)

    def demand(self, job: Job) -> Demand:
        demand = self._queries.demand(job)
        return (
            replace(demand, exclusive=True)
            if self._journal.history(job).needs_empty_nodes
            else demand
        )

    def _choose_victims(
        self, handover: Handover, demand: Demand, spared: Sequence[str] = ()
    ) -> None:
        """Plan again on the reserved nodes, and tell the victims unless it is too early."""
        survey = self._look()
        machine = self._machine(survey, handover)
        clearing = survey.clear(
            on_nodes(demand, handover), machine, handover.deadline, reserved=True
        )
        fresh = survey.jobs.get(handover.job)
        if fresh is None or fresh.state != "PENDING":
            self._finish(handover, fresh)
            return
        if not isinstance(clearing, Clearing):
            self._close(handover, "its nodes can no longer be freed in time")
            return
        others = {job for job in (*spared, *clearing.spared) if job in survey.jobs}
        clearing = replace(
            clearing,
            spared=tuple(sorted(others - clearing.victims.keys())),
            gap=max(handover.gap, clearing.gap),
        )
        self._journal.record(handover.job, f"plan: {explain.plan(clearing)}")
        handover.awaited = {
            job: Awaited(survey.jobs[job].restarts, survey.jobs[job].ends_at or 0, stopped_by)
            for job, stopped_by in clearing.awaited.items()
        }
        handover.notice_at = _notice_at(survey, clearing)
        if handover.notice_at > survey.now:
            handover.stage, handover.checked_at = "waiting", survey.now
            self._journal.save()
        else:
            self._mark_victims(survey, handover, clearing)
            self.advance(survey, handover)

    def advance(self, survey: Survey, handover: Handover) -> None:
        job = survey.jobs.get(handover.job)
        if handover.stage == "closing":
            self._end(handover, "an earlier hand-over left it behind")
        elif job is None or job.state != "PENDING" or job.restarts != handover.restarts:
            self._finish(handover, job)
        elif handover.stage == "reserving":
            self._close(handover, "its reservation was interrupted")
        elif survey.now > handover.expires_at or job.reservation != reservation_for(job.id):
            self._close(handover, "its reservation ran out or was taken away")
        elif obstacle := why_blocked(job, survey.now) or escaped_job(survey, handover):
            self._close(handover, obstacle)
        elif self._renew(survey, handover):
            if survey.now > handover.deadline:
                self._journal.record(job.id, "its deadline has passed; the hand-over goes on")
            if handover.stage == "starting":
                self._await_start(survey, handover, job)
            elif handover.stage == "waiting":
                self._await_ends(survey, handover, job)
            elif not still_awaited(survey, handover) and (
                survey.now >= handover.cutoff or not self._someone_is_saving(handover)
            ):
                self._evict(survey, handover, job)

    def _await_ends(self, survey: Survey, handover: Handover, job: Job) -> None:
        if survey.now >= handover.notice_at or not still_awaited(survey, handover):
            demand, machine = self._read_again(survey, handover, job)
            if planned := cheaper_elsewhere(survey, handover, demand, machine):
                self._move(survey, handover, demand, planned)
            else:
                self._choose_victims(handover, demand)
        elif survey.now > handover.checked_at + survey.config.planner.poll:
            handover.checked_at = survey.now
            if lost := lost_nodes(survey, handover, *self._read_again(survey, handover, job)):
                self._close(handover, lost)

    def _mark_victims(self, survey: Survey, handover: Handover, clearing: Clearing) -> None:
        # However far the deadline, those who have saved do not idle for longer than the site's cap.
        longest_s = max(survey.config.saves.max_time, clearing.seconds)
        handover.cutoff = survey.now + min(clearing.budget_s, longest_s)
        handover.stage = "saving"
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
                self._changes.renew(handover.job, self._lease_s)
            except SlurmError as error:
                self._close(handover, f"its reservation could not be renewed ({error})")
                return False
            handover.expires_at = survey.now + self._lease_s
        return True

    def _evict(self, survey: Survey, handover: Handover, job: Job) -> None:
        victims = [v for v, each in handover.victims.items() if survey.attempt(v, each.restarts)]
        if victims:
            if obstacle := lost_nodes(survey, handover, *self._read_again(survey, handover, job)):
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
        demand, machine = self._read_again(survey, handover, job)
        if lost := lost_nodes(survey, handover, demand, machine):
            self._close(handover, lost)
        elif stuck and must_go_elsewhere(survey, handover, demand, machine):
            self._close(handover, f"job {stuck[0]} is stuck completing on its nodes")
        elif is_crowded_out(survey, handover) and not self._journal.history(job).needs_empty_nodes:
            self._journal.history(job).needs_empty_nodes = True
            self._close(
                handover, "Slurm did not start it beside other jobs, so it gets empty nodes"
            )
        elif survey.now > handover.busy_at + START_WITHIN_S:
            # The cause is unknown, so more victims would probably be wasted too.
            self._journal.history(job).failed_handovers = MAX_FAILED_HANDOVERS
            self._close(handover, f"Slurm did not start it on the freed nodes ({job.reason})")

    def _finish(self, handover: Handover, job: Job | None) -> None:
        job = job or self._queries.job(handover.job)
        if job and job.started_at and job.nodes:
            spare_s = handover.deadline - job.started_at
            margin = f"{format_time(abs(spare_s))} {'before' if spare_s >= 0 else 'after'}"
            nodes = hostlist(job.nodes)
            story = f"started on {nodes}, {margin} its deadline"
            if handover.stage == "reserving":
                # It was too quick for a plan to be told.
                story += ", without evicting anyone"
        else:
            story = "left the queue; no more is done for it"
        self._journal.record(handover.job, story)
        self._end(handover, story)

    def _close(self, handover: Handover, why: str) -> None:
        self._journal.record(handover.job, f"hand-over undone: {why}")
        history = self._journal.state.jobs.get(handover.job)
        if history and handover.stage in ("evicting", "starting") and handover.victims:
            history.failed_handovers += 1
        self._end(handover, f"hand-over undone: {why}")

    def _end(self, handover: Handover, why: str) -> None:
        handover.stage, handover.victims, handover.awaited = "closing", {}, {}
        self._journal.save()
        # It may have ended, or never have been attached.
        with contextlib.suppress(SlurmError):
            self._changes.detach(handover.job, why)
        self._changes.unreserve(handover.job, why)
        del self._all[handover.job]

    def _read_again(self, survey: Survey, handover: Handover, job: Job) -> tuple[Demand, Machine]:
        return self.demand(job), self._machine(survey, handover)

    def _machine(self, survey: Survey, handover: Handover) -> Machine:
        """Without the hand-over's own reservation."""
        machine, own = self._queries.machine(survey.jobs.values()), reservation_for(handover.job)
        return replace(
            machine, reservations=tuple(r for r in machine.reservations if r.name != own)
        )


def _notice_at(survey: Survey, clearing: Clearing) -> float:
    """Victims work on while other jobs are awaited, until they need the time left to save."""
    if not clearing.awaited:
        return 0
    savers = (survey.jobs[job] for job, action in clearing.victims.items() if action == SAVE)
    saves_s = sum(survey.price(job).save_s or 0 for job in savers)
    return max(clearing.awaited.values()) - (saves_s + _NOTICE_MARGIN_S if saves_s else 0)


def _cause(handover: Handover) -> str:
    return f"for urgent job {handover.job}"
