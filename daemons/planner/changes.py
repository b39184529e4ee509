"""The planner's only way to change Slurm, so that each change has a reason and an audit line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from moorage.daemons import audit
from moorage.daemons.audit import Fact, PlannerAction
from moorage.daemons.planner.state import Eviction, Journal
from moorage.policies.cluster import Job
from moorage.slurm.actions import PLACEMENT_PREFIX, RELEASE_S, Actions, reservation_for
from moorage.slurm.commands import SlurmError
from moorage.slurm.values import hostlist

Facts = Mapping[str, Fact]


class Changes:
    def __init__(self, actions: Actions, journal: Journal) -> None:
        self._actions, self._journal = actions, journal

    def reserve(
        self, job: Job, nodes: Sequence[str], lease_s: float, why: str, plan: Facts
    ) -> None:
        with self._audited("reserve", why, {job.id: {**plan, "lease_s": lease_s}}):
            self._actions.reserve(reservation_for(job.id), nodes, job.uid, lease_s)

    def attach(self, job: str) -> None:
        with self._audited("attach", "only it may use its reservation", {job: {}}):
            self._actions.attach(job, reservation_for(job))

    def renew(self, job: str, lease_s: float) -> None:
        with self._audited("renew", "its hand-over goes on", {job: {"lease_s": lease_s}}, True):
            self._actions.renew(reservation_for(job), lease_s)

    def move(self, job: str, nodes: Sequence[str], lease_s: float) -> None:
        with self._audited("move", "other nodes now cost less", {job: {"nodes": hostlist(nodes)}}):
            self._actions.move(reservation_for(job), nodes, lease_s)

    def detach(self, job: str, why: str) -> None:
        with self._audited("detach", why, {job: {}}):
            self._actions.attach(job, "")

    def unreserve(self, job: str, why: str) -> None:
        with self._audited("unreserve", why, {job: {}}):
            self._actions.unreserve(reservation_for(job))

    def place(self, job: str, uid: int, node: str, lease_s: float, why: str) -> None:
        with self._audited("place", why, {job: {"nodes": node, "lease_s": lease_s}}):
            self._actions.reserve(PLACEMENT_PREFIX + job, [node], uid, lease_s)
            self._actions.attach(job, PLACEMENT_PREFIX + job)

    def renew_placement(self, job: str, lease_s: float) -> None:
        with self._audited("renew", "its GPU is being left", {job: {"lease_s": lease_s}}, True):
            self._actions.renew(PLACEMENT_PREFIX + job, lease_s)

    def end_placement(self, job: str, attached: bool) -> None:
        with self._audited("unreserve", "its placement is over", {job: {}}):
            try:
                if attached:
                    self._actions.attach(job, "")
            finally:
                self._actions.unreserve(PLACEMENT_PREFIX + job)

    def defer(self, job: str, for_s: float, why: str) -> None:
        with self._audited("defer", why, {job: {"for_s": for_s}}, True):
            self._actions.start_after([job], for_s)

    def end_offender(self, job: Job, node: str) -> None:
        with self._audited("signal", f"it is over its share of a GPU of {node}", {job.id: {}}):
            if job.batch:
                # So that it fails, as on one node, and Slurm clears up after it.
                self._actions.signal(job.id, "B:KILL")
            else:
                self._actions.cancel([job.id])

    def allow_switches(self, job: str, count: int) -> None:
        with self._audited("raise-switches", "to be on time", {job: {"switches": count}}):
            self._actions.allow_switches(job, count)

    def requeue(self, evictions: Sequence[Eviction]) -> None:
        with self._audited("requeue", "", {each.job: _stopping(each) for each in evictions}):
            self._actions.requeue([each.job for each in evictions])

    def cancel(self, evictions: Sequence[Eviction]) -> None:
        with self._audited("cancel", "", {each.job: _stopping(each) for each in evictions}):
            self._actions.cancel([each.job for each in evictions])

    def hold(self, jobs: Sequence[str], for_s: float, why: str, renewed: bool = False) -> None:
        with self._audited("hold", why, {job: {"for_s": for_s} for job in jobs}, renewed):
            self._actions.start_after(jobs, for_s)

    def release(self, job: str, why: str, after_s: float = RELEASE_S) -> None:
        with self._audited("release", why, {job: {"after_s": after_s}}):
            self._actions.start_after([job], after_s)

    def signal(self, eviction: Eviction) -> None:
        facts: Facts = {"signal": eviction.signal, "restarts": eviction.restarts}
        with self._audited("signal", f"to save {eviction.cause}", {eviction.job: facts}):
            self._actions.signal(eviction.job, eviction.signal)

    def tell(self, job: str, raw_id: int, text: str, why: str) -> None:
        with self._audited("tell", why, {job: {"text": text}}, True):
            self._actions.tell(raw_id, text)

    @contextmanager
    def _audited(
        self, action: PlannerAction, why: str, jobs: Mapping[str, Facts], fold: bool = False
    ) -> Iterator[None]:
        """A line for each job, whose facts may have a `why` of its own."""
        error = None
        try:
            yield
        except SlurmError as failure:
            error = str(failure)
            raise
        except BaseException as failure:
            error = repr(failure)
            raise
        finally:
            for job, facts in jobs.items():
                audit.record(
                    action,
                    str(facts.get("why", why)),
                    outcome="done" if error is None else "failed",
                    # What failed is tried again at every step.
                    fold=fold or error is not None,
                    job=job,
                    uid=self._journal.owner(job),
                    error=error,
                    **{name: fact for name, fact in facts.items() if name != "why"},
                )


def _stopping(eviction: Eviction) -> Facts:
    return {
        "why": eviction.cause,
        "restarts": eviction.restarts,
        "reason": eviction.reason,
        "result": eviction.result,
        "nodes": hostlist(node for nodes in eviction.parts.values() for node in nodes),
        "lost_node_s": eviction.lost_node_s,
    }
