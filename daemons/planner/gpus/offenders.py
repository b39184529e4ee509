"""Ends a job of several nodes that one of them is ending for its use of a GPU."""

from collections.abc import Mapping, Sequence

from moorage.daemons.planner.changes import Changes
from moorage.daemons.planner.survey import Survey
from moorage.protocol.cluster import GpuReport


class Offenders:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._ended: set[tuple[int, int]] = set()

    def end(self, survey: Survey, reports: Mapping[str, Sequence[GpuReport]]) -> None:
        ending = {
            (tenant.raw_id, tenant.restarts): node
            for node, gpus in reports.items()
            for gpu in gpus
            for tenant in gpu.tenants
            if tenant.state == "ending"
        }
        self._ended &= ending.keys()
        for job in survey.jobs.values() if ending else ():
            attempt = (min(job.parts), job.restarts)
            is_due = attempt in ending and attempt not in self._ended
            if is_due and job.state == "RUNNING" and len(job.nodes) > 1:
                self._changes.end_offender(job, ending[attempt])
                self._ended.add(attempt)
