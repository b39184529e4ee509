"""Answers `moorage status`, `why` and `plan`, and takes in `rehearse`. It changes no state."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import msgspec

from moorage.daemons.planner import explain, memory
from moorage.daemons.planner.admission import CANNOT
from moorage.daemons.planner.gpus import tenants
from moorage.daemons.planner.gpus.explain import standing as gpu_standing
from moorage.daemons.planner.health import Health
from moorage.daemons.planner.rehearsals import Rehearsals
from moorage.daemons.planner.setbacks import clear_ahead_of_waiters
from moorage.daemons.planner.state import Eviction, Handover
from moorage.daemons.planner.survey import Survey
from moorage.daemons.site import SWITCHED_OFF
from moorage.errors import BadInputError, MoorageError
from moorage.policies.clearing import Shortfall
from moorage.policies.cluster import Demand, Job, Machine
from moorage.policies.usability import why_unplannable
from moorage.protocol import questions
from moorage.slurm.queries import Queries
from moorage.slurm.values import hostlist
from moorage.units import format_clock, format_time, printable

log = logging.getLogger(__name__)

_RECENT_EVENTS = 12
# The least time from one question to the next, since each one queries slurmctld.
_GAP_S = 0.05
_ANSWERS = {
    "stopped": "saved",
    "declared": "saved",
    "captured": "captured",
    "failed": "failed",
    "finished": "finishing",
}


class Desk:
    def __init__(
        self, health: Health, queries: Queries, rehearsals: Rehearsals, look: Callable[[], Survey]
    ) -> None:
        self._health, self._queries, self._look = health, queries, look
        self._rehearsals = rehearsals
        self._answered_at = 0.0

    def answer(
        self, uid: int, question: questions.Question
    ) -> questions.Reply | Future[questions.Reply]:
        time.sleep(max(0, self._answered_at + _GAP_S - time.monotonic()))
        try:
            survey = self._look()
            # The planner sees every job, and must not show more than Slurm would.
            viewer = uid if survey.settings.private_jobs and uid not in (0, os.getuid()) else None
            answer: msgspec.Struct
            match question:
                case questions.AskStatus():
                    answer = self._status(survey, viewer)
                case questions.AskWhy(job):
                    answer = self._why(survey, job, viewer)
                case questions.AskRehearse(job, within_s):
                    found = self._to_rehearse(survey, job, viewer)
                    return self._rehearsals.begin(survey, found, uid, within_s)
                case questions.AskPlan() if viewer is None:
                    answer = self._quote(survey, question)
                case _:
                    raise MoorageError("jobs are private here, so only administrators see plans")
            return questions.reply(answer)
        except MoorageError as error:
            return questions.Reply(error=str(error), bad_input=isinstance(error, BadInputError))
        finally:
            self._answered_at = time.monotonic()

    def _status(self, survey: Survey, viewer: int | None) -> questions.Status:
        jobs = [job for job in survey.jobs.values() if viewer in (None, job.uid)]
        histories = [h for h in survey.state.jobs.values() if viewer in (None, h.uid)]
        events = sorted((e for history in histories for e in history.events), key=lambda e: e.time)
        checkpointing = []
        for job in jobs:
            if ask := survey.reports.checkpointing(job.parts, job.restarts).ask:
                priced, standing = survey.price(job), survey.standing(job)
                checkpointing.append(
                    questions.CheckpointingStatus(
                        *(job.id, job.user, len(job.nodes), ask, round(priced.unsaved_s, 1)),
                        *(standing.save_s, standing.capture_s, priced.flushes_behind),
                    )
                )
        return questions.Status(
            mode=survey.config.preemption.mode,
            nodes_connected=len(survey.reports.connected()),
            problems=self._health.problems(survey),
            enabled=survey.config.cluster.enabled,
            urgent=tuple(
                _urgent(survey, job)
                for job in jobs
                if job.request.urgent_s is not None
                and (job.state == "PENDING" or job.id in survey.state.handovers)
            ),
            checkpointing=tuple(checkpointing),
            memory=memory.by_job(survey.reports.tiers(), memory.names_of(jobs)),
            gpus=tenants.by_gpu(survey.reports.gpus(), memory.names_of(jobs)),
            events=tuple(events[-_RECENT_EVENTS:]),
            flushing=tuple(
                questions.FlushingStatus(job.id, job.user, _flushing(eviction), eviction.evicted_at)
                for job in jobs
                if (eviction := survey.state.evictions.get(job.id)) and eviction.is_flushing
            ),
        )

    def _why(self, survey: Survey, job_id: str, viewer: int | None) -> questions.Why:
        job = survey.jobs.get(job_id) or self._queries.job(job_id)
        history = survey.state.jobs.get(job.id if job else job_id)
        known = job or history
        if known is None or viewer not in (None, known.uid):
            raise BadInputError(f"job {job_id}: neither Slurm nor the planner knows it")
        events = tuple(history.events) if history else ()
        if job is None:
            return questions.Why(job_id, "it has ended", events)
        gpus = tenants.by_gpu(survey.reports.gpus(), memory.names_of([job]))
        summary = "; ".join(filter(None, (gpu_standing(job.id, gpus), _summary(survey, job))))
        return questions.Why(job_id, summary, events)

    def _to_rehearse(self, survey: Survey, job_id: str, viewer: int | None) -> Job:
        visible = (job.id for job in survey.jobs.values() if viewer in (None, job.uid))
        if element := next((name for name in visible if name.startswith(f"{job_id}_")), None):
            raise BadInputError(f"job {job_id} is an array; name one element, as in {element}")
        job = survey.jobs.get(job_id) or self._queries.job(job_id)
        known = job or survey.state.jobs.get(job_id)
        if known is None or viewer not in (None, known.uid):
            raise BadInputError(f"job {job_id}: neither Slurm nor the planner knows it")
        if job is None:
            raise MoorageError(f"job {job_id} cannot rehearse: it has ended")
        return job

    def _asked_for(self, survey: Survey, asked: questions.AskPlan, machine: Machine) -> Demand:
        if asked.job is not None:
            job = survey.jobs.get(asked.job)
            if job is None or job.state != "PENDING" or len(job.parts) > 1:
                raise BadInputError(
                    f"--job={asked.job}: not a single pending job; submit one with sbatch --hold"
                )
            return replace(self._queries.demand(job), waiting_since=None)
        names = [
            partition.name
            for partition in machine.partitions.values()
            if partition.name == asked.partition or (partition.default and not asked.partition)
        ]
        if not names:
            known = ", ".join(machine.partitions)
            raise BadInputError(
                f"--partition={printable(asked.partition or '')}: write one of {known}"
            )
        return Demand(asked.nodes, tuple(names))

    def _quote(self, survey: Survey, asked: questions.AskPlan) -> questions.Quote:
        machine = self._queries.machine(survey.jobs.values())
        demand = self._asked_for(survey, asked, machine)
        licenses = self._queries.free_licenses() if demand.licenses else {}
        if obstacle := why_unplannable(demand, licenses):
            return questions.Quote(False, obstacle)
        started = time.perf_counter()
        deadline = survey.now + asked.within_s
        clearing, _ = clear_ahead_of_waiters(survey, demand, machine, deadline, whole_curve=True)
        solve_s = time.perf_counter() - started
        if isinstance(clearing, Shortfall):
            return questions.Quote(
                False, explain.shortfall(survey, clearing), solve_seconds=solve_s
            )
        # The curve is in time until the start, as --within and --urgent are.
        clearing_s = round(survey.clearing_s) if clearing.victims or clearing.awaited else 0
        summary = explain.plan(clearing)
        if asked.within_s < clearing_s:
            summary += (
                f"; not to be promised, as victims may take {format_time(clearing_s)} to clear"
            )
        return questions.Quote(
            feasible=True,
            summary=summary,
            loss=round(clearing.loss, 1),
            seconds=clearing.seconds + clearing_s,
            nodes=clearing.nodes,
            victims=tuple(
                questions.PlannedVictim(job, action, explain.price(survey.price(survey.jobs[job])))
                for job, action in clearing.victims.items()
            ),
            curve=tuple(
                questions.CurvePoint(seconds + clearing_s, round(loss, 1))
                for seconds, loss in clearing.curve
            ),
            solve_seconds=solve_s,
            awaited=tuple(clearing.awaited),
            gap=clearing.gap,
        )


def _urgent(survey: Survey, job: Job) -> questions.UrgentStatus:
    handover = survey.state.handovers.get(job.id)
    deadline = survey.deadline_of(job) if job.eligible_at else None
    summary = _summary(survey, job)
    if handover is None:
        late = summary.startswith(CANNOT) or (deadline is not None and survey.now > deadline)
        state = "late" if late else "waiting"
        return questions.UrgentStatus(job.id, job.user, deadline, state, summary, (), ())
    victims = tuple(
        questions.VictimStatus(name, each.action, _victim_state(survey.state.evictions.get(name)))
        for name, each in handover.victims.items()
    )
    return questions.UrgentStatus(
        job.id, job.user, deadline, handover.stage, summary, handover.nodes, victims
    )


def _flushing(eviction: Eviction) -> tuple[str, ...]:
    return tuple(node for nodes in eviction.flushing.values() for node in nodes)


def _victim_state(eviction: Eviction | None) -> str:
    if eviction is None or eviction.stage != "marked":
        return "evicted"
    if eviction.ask is None:
        return "marked"
    return _ANSWERS.get(eviction.answer or "", "saving")


def _handing_over(handover: Handover) -> str:
    nodes = hostlist(handover.nodes)
    if handover.stage == "waiting":
        stopped_by = max(each.stopped_by for each in handover.awaited.values())
        return f"{nodes} reserved; it starts {explain.awaiting(list(handover.awaited), stopped_by)}"
    if handover.stage == "saving":
        return f"{nodes} reserved; victims have until {format_clock(handover.cutoff)} to save"
    return f"{nodes} reserved; waiting for Slurm to start it there"


def _summary(survey: Survey, job: Job) -> str:
    history = survey.state.jobs.get(job.id)
    state = job.state.lower()
    if job.request.urgent_s is not None and job.started_at and job.nodes:
        waited_s = max(0, job.started_at - (job.eligible_at or job.started_at))
        started = (
            f"it is {state}, and started {format_time(waited_s)} after becoming eligible, "
            f"against a deadline of {format_time(job.request.urgent_s)}"
        )
        if survey.why_protected(job) is None:
            return f"{started}; being over its user's limit, it may be a victim"
        return started
    if job.request.urgent_s is not None and job.state == "PENDING":
        if not survey.config.cluster.enabled:
            return f"{SWITCHED_OFF}, so it queues as any other job"
        if handover := survey.state.handovers.get(job.id):
            late = "its deadline has passed; " if survey.now > handover.deadline else ""
            return late + _handing_over(handover)
        return (history and history.verdict) or "it is urgent, and has not been planned for yet"
    eviction = survey.state.evictions.get(job.id)
    if eviction and eviction.is_flushing:
        nodes = hostlist(_flushing(eviction))
        return f"it is captured, and held until the flush on {nodes} has made it durable"
    if job.state != "RUNNING":
        return f"it is {state}"
    for waiting in survey.state.handovers.values():
        if job.id in waiting.awaited:
            return f"it is left to end by itself; urgent job {waiting.job} then has its place"
    if eviction:
        return f"it is {_victim_state(eviction)} {eviction.cause}"
    if not survey.config.cluster.enabled:
        return f"it cannot be a victim: {SWITCHED_OFF}"
    if protection := survey.why_protected(job):
        return f"it cannot be a victim: {protection}"
    return f"it may be a victim: {explain.standing(survey, job)}"
