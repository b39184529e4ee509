"""The planner's control loop: look at Slurm, move everything on a step, wait."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moorage.config import Config, uid_of
from moorage.daemons.planner.admission import Admission
from moorage.daemons.planner.desk import Desk
from moorage.daemons.planner.evictions import Evictions
from moorage.daemons.planner.flushes import Flushes
from moorage.daemons.planner.handovers import Handovers
from moorage.daemons.planner.limits import Limits
from moorage.daemons.planner.pace import Pace
from moorage.daemons.planner.rehearsals import Rehearsals
from moorage.daemons.planner.reports import Reports
from moorage.daemons.planner.state import Journal, State
from moorage.daemons.planner.survey import Survey
from moorage.daemons.planner.switchboard import Switchboard
from moorage.daemons.service import start_service
from moorage.errors import BadInputError, MoorageError
from moorage.slurm.actions import Actions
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


def run(config: Config) -> None:
    if os.getuid() != uid_of(config.cluster.slurm_user):
        raise BadInputError(
            f"the planner must run as SlurmUser ({config.cluster.slurm_user}), or nodes ignore it"
        )
    state_dir = Path(config.planner.state_dir)
    start_service("planner", state_dir, 0o700)
    Planner(config, Journal(state_dir), Commands()).run()


class Planner:
    def __init__(self, config: Config, journal: Journal, commands: Commands) -> None:
        self._config, self._journal = config, journal
        self._queries, actions = Queries(commands), Actions(commands)
        self._reports, self._pace = Reports(), Pace()
        self._switchboard = Switchboard(config, self._reports, self._pace)
        lease_s = config.preemption.lease
        self._rehearsals = Rehearsals(journal, self._pace)
        self._evictions = Evictions(journal, actions, self._switchboard, self._rehearsals, lease_s)
        self._flushes = Flushes(journal, actions, lease_s)
        self._handovers = Handovers(
            journal, self._queries, actions, self._evictions, self._look, lease_s
        )
        self._admission = Admission(journal, self._queries, actions, self._handovers)
        self._limits = Limits(journal, self._evictions, self._look)
        self._strays_removed = False

    def run(self) -> None:
        # Nodes that connect must get the standing marks, not an empty list.
        self._evictions.publish()
        desk = Desk(
            self._journal,
            self._queries,
            self._rehearsals,
            lambda: self._survey(self._journal.saved_state),
        )
        self._switchboard.start(desk.answer)
        log.info("listening on %s:%d", self._config.planner.host, self._config.planner.port)
        self._await_nodes()
        while True:
            wait_s: float = _RETRY_S
            with self._attempt():
                wait_s = self._step()
            self._journal.save()
            self._pace.wait(wait_s)

    def _await_nodes(self) -> None:
        until = time.monotonic() + _ROLL_CALL_S
        with self._attempt():
            busy = {node for job in self._queries.jobs().values() for node in job.nodes}
            while time.monotonic() < until and not busy <= self._reports.connected():
                time.sleep(0.05)

    def _step(self) -> float:
        """Returns how long the next one may wait."""
        if not self._strays_removed:
            self._handovers.remove_strays()
            self._strays_removed = True
        survey = self._look()
        acting = bool(survey.state.handovers or survey.state.evictions)
        self._evictions.observe(survey)
        for handover in list(survey.state.handovers.values()):
            with self._attempt(handover.job):
                self._handovers.advance(survey, handover)
        with self._attempt():
            self._limits.carry_over(survey)
        self._reconcile(survey)
        if acting:
            survey = self._look()
        # Leases are not renewed during planning. Jobs left over are due again shortly.
        until = time.monotonic() + self._config.preemption.lease / 4
        for job in self._admission.due(survey):
            if time.monotonic() > until:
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
        self._journal.forget_old_jobs(survey.jobs)
        wait_s = self._longest_wait_s(survey)
        return min(wait_s, _RESTART_POLL_S) if self._evictions.remind(survey) else wait_s

    def _reconcile(self, survey: Survey) -> None:
        self._evictions.reconcile(survey, self._handovers.victims() | self._limits.wanted(survey))

    def _longest_wait_s(self, survey: Survey) -> float:
        state, now = survey.state, time.time()
        moments = [now + self._config.planner.poll, self._limits.next_notice_at]
        moments += [h.cutoff for h in state.handovers.values() if h.cutoff > survey.now]
        moments += [h.notice_at for h in state.handovers.values() if h.notice_at > survey.now]
        moments += [e.deadline for e in state.evictions.values() if e.deadline > survey.now]
        moments += [self._admission.next_look_at, self._rehearsals.next_deadline]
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
            log.exception("unexpected fault%s", f" with job {job}" if job else "")
