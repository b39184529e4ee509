"""The planner's control loop: look at Slurm, move everything on a step, wait."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moorage.config import Config, uid_of
from moorage.daemons import audit
from moorage.daemons.planner import metrics
from moorage.daemons.planner.admission import Admission
from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.deadlines import Deadlines
from moorage.daemons.planner.desk import Desk
from moorage.daemons.planner.evictions import Evictions
from moorage.daemons.planner.exporter import Exporter
from moorage.daemons.planner.flushes import Flushes
from moorage.daemons.planner.gpus import board
from moorage.daemons.planner.gpus.offenders import Offenders
from moorage.daemons.planner.gpus.steerer import Steerer
from moorage.daemons.planner.handovers import Handovers
from moorage.daemons.planner.health import Health
from moorage.daemons.planner.limits import Limits
from moorage.daemons.planner.pace import Pace
from moorage.daemons.planner.rehearsals import Rehearsals
from moorage.daemons.planner.reports import Reports
from moorage.daemons.planner.state import Journal, State
from moorage.daemons.planner.survey import Survey
from moorage.daemons.planner.switchboard import Images, Switchboard
from moorage.daemons.service import Hangups, announce_start, start_service
from moorage.daemons.site import PLANNER_RESTART_KEYS, Site
from moorage.errors import BadInputError, MoorageError
from moorage.protocol.cluster import ImageOrder
from moorage.slurm.actions import Actions
from moorage.slurm.backends import connect
from moorage.slurm.commands import Commands
from moorage.slurm.queries import Queries

log = logging.getLogger(__name__)

# Answers wake the planner at once, so these bound only how soon it sees what Slurm or users did.
_HANDOVER_POLL_S = 0.5
_NOTICE_POLL_S = 2
_RESTART_POLL_S = 1
_RETRY_S = 2
# Every node daemon has redialled by then; before, a job that can save might look as if it cannot.
_ROLL_CALL_S = 3


def run(load: Callable[[], Config]) -> None:
    hangups = Hangups()
    audit.trail.sign("planner", socket.gethostname())
    site = Site(load, PLANNER_RESTART_KEYS)
    user = site.config.cluster.slurm_user
    if os.getuid() != uid_of(user):
        raise BadInputError(f"the planner must run as SlurmUser ({user}), or nodes ignore it")
    state_dir = Path(site.config.planner.state_dir)
    start_service("planner", state_dir, 0o700)
    Planner(site, Journal(state_dir), connect(site.config.planner.slurm_backend)).run(hangups)


def _coming_images(survey: Survey) -> dict[str, Images]:
    coming: dict[str, Images] = {}
    for handover in survey.state.handovers.values():
        if (job := survey.jobs.get(handover.job)) and job.request.image:
            order = ImageOrder(job.id, job.uid, job.request.image)
            for node in handover.nodes:
                coming[node] = (*coming.get(node, ()), order)
    return coming


class Planner:
    def __init__(self, site: Site, journal: Journal, commands: Commands) -> None:
        self._site, self._journal = site, journal
        self._queries = metrics.timed(Queries(commands), "read")
        changes = Changes(metrics.timed(Actions(commands), "change"), journal)
        self._reports, self._pace = Reports(), Pace()
        self._switchboard = Switchboard(site.config, self._reports, self._pace)
        self._rehearsals = Rehearsals(journal, self._pace)
        self._evictions = Evictions(journal, changes, self._switchboard, self._rehearsals, site)
        self._flushes = Flushes(journal, changes)
        self._handovers = Handovers(
            journal, self._queries, changes, self._evictions, self._look, site
        )
        self._admission = Admission(journal, self._queries, changes, self._handovers)
        self._limits = Limits(journal, self._evictions, self._look)
        state_dir = Path(site.config.planner.state_dir)
        self._steerer = Steerer(journal, self._queries, changes, state_dir)
        self._offenders = Offenders(changes)
        self._deadlines = Deadlines(journal, self._queries)
        self._exporter = Exporter(self._switchboard.loop)
        self._health = Health(site, journal, self._reports, self._exporter)
        self._strays_removed = False
        self._reload_due = threading.Event()
        # The hand-overs that began under another configuration, and have not been held to this one.
        self._unreviewed = set(journal.state.handovers)

    @property
    def _config(self) -> Config:
        return self._site.config

    def run(self, hangups: Hangups) -> None:
        # Nodes that connect must get the standing marks, not an empty list.
        self._evictions.publish()
        desk = Desk(
            self._health,
            self._queries,
            self._rehearsals,
            lambda: self._survey(self._journal.saved_state),
        )
        metrics.REGISTRY.register(self._health)
        self._switchboard.loop.add_reader(hangups, self._hung_up, hangups)
        self._switchboard.start(desk.answer)
        log.info("listening on %s:%d", self._config.planner.host, self._config.planner.port)
        self._exporter.follow(self._config.planner)
        announce_start(self._config)
        self._await_nodes()
        while True:
            wait_s: float = _RETRY_S
            with self._attempt(), metrics.STEPS.time():
                # Between two steps, so that each sees one configuration.
                self._reload()
                wait_s = self._step()
                metrics.LAST_STEP.set_to_current_time()
            self._journal.save()
            audit.trail.tend()
            self._pace.wait(wait_s)

    def _hung_up(self, hangups: Hangups) -> None:
        if hangups.take():
            self._reload_due.set()
            self._pace.wake()

    def _reload(self) -> None:
        if self._reload_due.is_set():
            self._reload_due.clear()
            before = self._config
            self._queries.forget_settings()
            self._site.reload()
            self._switchboard.switch(self._config.cluster.enabled)
            if self._config != before:
                self._unreviewed = set(self._journal.state.handovers)
            if self._config.time_limit.mode != before.time_limit.mode:
                self._limits.forget_warnings()
        self._exporter.follow(self._config.planner)

    def _await_nodes(self) -> None:
        until = time.monotonic() + _ROLL_CALL_S
        with self._attempt():
            busy = {node for job in self._queries.jobs().values() for node in job.nodes}
            while time.monotonic() < until and not busy <= self._reports.connected():
                time.sleep(0.05)

    def _is_dormant(self) -> bool:
        """Switched off with nothing left to undo, so that Slurm is not even asked."""
        state = self._journal.state
        busy = state.handovers or state.evictions or state.releases or self._steerer.is_busy
        return not (self._config.cluster.enabled or busy or self._rehearsals.next_deadline)

    def _step(self) -> float:
        """Returns how long the next one may wait."""
        if not self._strays_removed:
            self._handovers.remove_strays()
            self._strays_removed = True
        if self._is_dormant():
            self._health.note(None)
            return self._config.planner.poll
        # Read before the queue, so that it names no tenant that Slurm has not shown as running.
        gpus = self._reports.gpus()
        survey = self._look()
        acting = bool(survey.state.handovers or survey.state.evictions)
        self._evictions.observe(survey)
        for handover in list(survey.state.handovers.values()):
            with self._attempt(handover.job):
                if handover.job in self._unreviewed:
                    self._unreviewed.remove(handover.job)
                    self._handovers.review(survey, handover)
                if handover.job in survey.state.handovers:
                    self._handovers.advance(survey, handover)
        with self._attempt():
            self._limits.carry_over(survey, self._handovers.victims())
        self._reconcile(survey)
        if acting:
            survey = self._look()
        with self._attempt():
            self._offenders.end(survey, gpus)
        with self._attempt():
            self._steerer.step(survey, gpus)
        self._switchboard.let_go(board.leavers(gpus))
        # Leases are not renewed during planning. Jobs left over are due again shortly.
        until = time.monotonic() + self._config.preemption.lease / 4
        for job in self._admission.due(survey):
            if time.monotonic() > until or self._reload_due.is_set():
                break
            with self._attempt(job.id):
                if self._admission.consider(survey, job):
                    survey = self._look()
        self._limits.warn(survey)
        with self._attempt():
            self._rehearsals.advance(survey)
        self._flushes.watch(survey)
        self._reconcile(survey)
        self._evictions.release(survey, held=self._handovers.victims() | self._flushes.held())
        with self._attempt():
            self._deadlines.tally(survey)
        self._health.note(survey)
        self._journal.forget_old_jobs(survey.jobs)
        wait_s = self._longest_wait_s(survey)
        return min(wait_s, _RESTART_POLL_S) if self._evictions.remind(survey) else wait_s

    def _reconcile(self, survey: Survey) -> None:
        self._evictions.reconcile(survey, self._handovers.victims() | self._limits.wanted(survey))
        self._switchboard.announce(_coming_images(survey))

    def _longest_wait_s(self, survey: Survey) -> float:
        state, now = survey.state, time.time()
        moments = [now + self._config.planner.poll, self._limits.next_notice_at]
        moments += [h.cutoff for h in state.handovers.values() if h.cutoff > survey.now]
        moments += [h.notice_at for h in state.handovers.values() if h.notice_at > survey.now]
        moments += [e.deadline for e in state.evictions.values() if e.deadline > survey.now]
        moments += [self._admission.next_look_at, self._rehearsals.next_deadline]
        moments.append(self._steerer.next_look_at)
        leaving = (e.stage != "marked" and not e.is_flushing for e in state.evictions.values())
        if any(h.stage != "waiting" for h in state.handovers.values()) or any(leaving):
            moments.append(now + _HANDOVER_POLL_S)
        if state.evictions or state.releases or state.handovers:
            # Well within the lease, or a mark could lapse between two steps.
            moments.append(now + min(_NOTICE_POLL_S, self._config.preemption.lease / 4))
        return max(0.01, min(filter(None, moments)) - now)

    def _look(self) -> Survey:
        return self._survey(lambda: self._journal.state)

    def _survey(self, state: Callable[[], State]) -> Survey:
        settings, jobs = self._queries.settings, self._queries.jobs()
        return Survey(self._config, settings, jobs, self._reports, state(), time.time())

    @contextmanager
    def _attempt(self, job: str | None = None) -> Iterator[None]:
        """One job's trouble must not hold up the others. It is tried again at the next step."""
        try:
            yield
        except MoorageError as error:
            text = f"will try again: {error}"
            if job is None:
                log.warning("%s", text)
            else:
                self._journal.record(job, text)
        except Exception:
            # A fault of ours that one job brings out would otherwise recur at every restart.
            metrics.FAULTS.inc()
            log.exception("unexpected fault%s", f" with job {job}" if job else "")
