"""`moorage rehearse`: a notice that stops nothing, and the time that the job takes to answer it.

Rehearsals are no evictions, and are not kept across a restart: their notices lapse by themselves.
"""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from moorage.daemons import audit
from moorage.daemons.planner.pace import Pace
from moorage.daemons.planner.state import Journal
from moorage.daemons.planner.survey import Survey
from moorage.daemons.site import SWITCHED_OFF
from moorage.errors import BadInputError, MoorageError
from moorage.policies.cluster import Job
from moorage.protocol import questions
from moorage.protocol.cluster import Mark
from moorage.slurm.values import hostlist
from moorage.units import format_time


@dataclass
class _Rehearsal:
    job: Job
    asker: int
    notice: int
    within_s: float
    deadline: float
    outcome: Future[questions.Reply] = field(default_factory=Future)


class Rehearsals:
    """`begin` is called from the desk's thread, and all else from the control loop."""

    def __init__(self, journal: Journal, pace: Pace) -> None:
        self._journal, self._pace = journal, pace
        self._all: dict[str, _Rehearsal] = {}
        self._lock = threading.Lock()

    @property
    def next_deadline(self) -> float | None:
        return min((rehearsal.deadline for rehearsal in self._standing()), default=None)

    def begin(
        self, survey: Survey, job: Job, uid: int, within_s: float | None
    ) -> Future[questions.Reply]:
        """Whoever asks during a rehearsal of the same job shares it."""
        longest_s = survey.config.saves.max_time
        if within_s is not None and within_s > longest_s:
            raise BadInputError(f"--within: the site gives a save {format_time(longest_s)} at most")
        if refusal := _why_not(survey, job, uid):
            _audit(job, uid, "refused", error=refusal)
            raise MoorageError(f"job {job.id} cannot rehearse: {refusal}")
        within_s = within_s or longest_s
        fresh = _Rehearsal(job, uid, time.time_ns() // 1000, within_s, time.time() + within_s)
        with self._lock:
            rehearsal = self._all.setdefault(job.id, fresh)
        self._pace.wake()
        return rehearsal.outcome

    def marks(self) -> Iterator[tuple[tuple[str, ...], Mark]]:
        for each in self._standing():
            # A real notice wins.
            if each.job.id not in self._journal.state.evictions:
                for raw_id, nodes in each.job.parts.items():
                    yield nodes, _mark(each, raw_id)

    def advance(self, survey: Survey) -> None:
        for rehearsal in self._standing():
            # This look at Slurm may be older than the desk's.
            if survey.now < rehearsal.deadline - rehearsal.within_s:
                continue
            job = rehearsal.job
            try:
                result = self._result(survey, rehearsal)
            except MoorageError as error:
                _audit(job, rehearsal.asker, "failed", error=str(error))
                self._end(job, f"rehearsal given up: {error}")
                rehearsal.outcome.set_result(questions.Reply(error=f"job {job.id}: {error}"))
            else:
                if result:
                    times = {"capture_s": result.captured_seconds, "save_s": result.durable_seconds}
                    _audit(job, rehearsal.asker, "done", **times)
                    self._end(job, f"rehearsed: {result.summary}")
                    rehearsal.outcome.set_result(questions.reply(result))

    def _standing(self) -> list[_Rehearsal]:
        with self._lock:
            return list(self._all.values())

    def _end(self, job: Job, story: str) -> None:
        self._journal.history(job)
        self._journal.record(job.id, story)
        self._journal.save()
        with self._lock:
            del self._all[job.id]

    def _result(self, survey: Survey, rehearsal: _Rehearsal) -> questions.Rehearsed | None:
        job = rehearsal.job
        if not survey.config.cluster.enabled:
            raise MoorageError(SWITCHED_OFF)
        if eviction := survey.state.evictions.get(job.id):
            raise MoorageError(f"a real notice, {eviction.cause}, took the rehearsal's place")
        timing = survey.reports.timing(job.parts, job.restarts, rehearsal.notice)
        if timing.durable_s is not None:
            # For its later attempts. This one's own reports now say as much.
            history = self._journal.history(job)
            history.save_s, history.capture_s = timing.durable_s, timing.captured_s
            return _rehearsed(survey, job, timing.captured_s, timing.durable_s)
        if timing.broke_off or not survey.attempt(job.id, job.restarts):
            raise MoorageError(
                "it ended, or closed its Checkpointer, before the save was durable; see its log"
            )
        if survey.now >= rehearsal.deadline:
            raise MoorageError(
                f"no durable save within {format_time(rehearsal.within_s)}; "
                "its save is slower than that, or it does not call tick"
            )
        return None


def _audit(job: Job, asker: int, outcome: audit.Outcome, **facts: audit.Fact) -> None:
    audit.record(
        "rehearse",
        f"uid {asker} asked",
        outcome=outcome,
        fold=outcome == "refused",
        job=job.id,
        restarts=job.restarts,
        uid=job.uid,
        asker_uid=asker,
        **facts,
    )


def _why_not(survey: Survey, job: Job, uid: int) -> str | None:
    if uid not in (job.uid, 0, os.getuid()):
        return "only its owner or an administrator may ask"
    if not survey.config.cluster.enabled:
        return SWITCHED_OFF
    if job.state != "RUNNING":
        return f"it is {job.state.lower()}, not running"
    if eviction := survey.state.evictions.get(job.id):
        return f"it has a real notice, {eviction.cause}"
    if silent := job.nodes - survey.reports.connected():
        return f"there is no node daemon on {hostlist(silent)}"
    ask = survey.reports.checkpointing(job.parts, job.restarts).ask
    if ask is None:
        return "it has no open Checkpointer that can be asked, which takes --ckpt-dir"
    if ask != "library":
        return (
            f"it is asked by --ckpt-{ask}, which may end the program and cannot be taken back; "
            "only a job with a Checkpointer can save and be sure to go on"
        )
    return None


def _rehearsed(
    survey: Survey, job: Job, captured_s: float | None, durable_s: float
) -> questions.Rehearsed:
    priced = survey.price(job)
    allowed_s = priced.save_s or 0
    captured = "" if captured_s is None else f"captured {format_time(captured_s)} and "
    until = "captured, and flushes behind the hand-over" if priced.flushes_behind else "durable"
    summary = (
        f"{captured}durable {format_time(durable_s)} after the notice; "
        f"the planner now allows it {format_time(allowed_s)} until it is {until}"
    )
    return questions.Rehearsed(
        job=job.id,
        summary=summary,
        captured_seconds=captured_s and round(captured_s, 4),
        durable_seconds=round(durable_s, 4),
        allowed_seconds=allowed_s,
        flushes_behind=priced.flushes_behind,
    )


def _mark(rehearsal: _Rehearsal, raw_id: int) -> Mark:
    return Mark(
        job=rehearsal.job.id,
        raw_id=raw_id,
        restarts=rehearsal.job.restarts,
        notice=rehearsal.notice,
        reason="rehearsal",
        ask="library",
        signal="",
        deadline=rehearsal.deadline,
        expires_at=rehearsal.deadline,
        wait=False,
        fallback="requeue",
        text="moorage: rehearsal of a notice: the job saves now, and goes on",
    )
