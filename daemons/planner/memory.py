"""Adds up what nodes say of jobs' memory tiers, for `moorage status` and the metrics."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from moorage.policies.cluster import Job
from moorage.protocol.cluster import Migrations, TierReport
from moorage.protocol.questions import MemoryStatus

# A running job's id and user, by the raw id that nodes know it by.
Names = Mapping[int, tuple[str, str]]


def names_of(jobs: Iterable[Job]) -> Names:
    running = (job for job in jobs if job.state != "PENDING")
    return {raw_id: (job.id, job.user) for job in running for raw_id in job.parts}


def by_job(nodes: Mapping[str, Sequence[TierReport]], names: Names) -> tuple[MemoryStatus, ...]:
    groups = defaultdict(list)
    for node, reports in nodes.items():
        for report in reports:
            if report.raw_id in names:
                groups[*names[report.raw_id], report.kind].append((node, report))
    found = []
    for (job, user, kind), heard in sorted(groups.items(), key=lambda group: group[1][0][1].raw_id):
        reports = [report for _, report in heard]
        moves = sum((report.migrations for report in reports), Migrations())
        tiers = zip_longest(*(report.tier_bytes for report in reports), fillvalue=0)
        found.append(
            MemoryStatus(
                job,
                user,
                kind,
                nodes=len({node for node, _ in heard}),
                tier_bytes=tuple(map(sum, tiers)),
                other_bytes=sum(report.other_bytes for report in reports),
                swapped_bytes=sum(report.swapped_bytes for report in reports),
                promoted_bytes=moves.promoted,
                demoted_bytes=moves.demoted,
                failed_bytes={
                    "pinned": moves.pinned,
                    "shared": moves.shared,
                    "no_room": moves.no_room,
                },
                batches=moves.batches,
                moving_seconds=round(moves.seconds, 3),
            )
        )
    return tuple(found)


def metrics(jobs: Iterable[MemoryStatus]) -> Iterator[Metric]:
    """The label is not `job`, which Prometheus keeps for itself."""
    labels = ["slurm_job", "class"]
    held = GaugeMetricFamily(
        "moorage_job_memory_bytes", "A job's memory in each tier.", labels=[*labels, "tier"]
    )
    moved = CounterMetricFamily(
        "moorage_job_migrated_bytes", "What was moved for a job.", labels=[*labels, "direction"]
    )
    failed = CounterMetricFamily(
        "moorage_job_unmoved_bytes", "What could not be moved.", labels=[*labels, "cause"]
    )
    for job in jobs:
        tiers = {str(level): size for level, size in enumerate(job.tier_bytes)}
        for family, values in (
            (held, tiers | {"other": job.other_bytes, "swap": job.swapped_bytes}),
            (moved, {"promoted": job.promoted_bytes, "demoted": job.demoted_bytes}),
            (failed, job.failed_bytes),
        ):
            for name, value in values.items():
                family.add_metric([job.id, job.mem_tier, name], value)
    yield from (held, moved, failed)
