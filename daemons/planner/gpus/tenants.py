"""Each GPU's tenants, for `moorage status` and the metrics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from moorage.daemons.planner.memory import Names
from moorage.protocol.cluster import GpuReport, TenantReport
from moorage.protocol.questions import GpuStatus, TenantStatus


def by_gpu(nodes: Mapping[str, Sequence[GpuReport]], names: Names) -> tuple[GpuStatus, ...]:
    """Of the jobs in `names` alone."""
    found = []
    for node, gpus in sorted(nodes.items()):
        for gpu in gpus:
            if tenants := [_tenant(t, *names[t.raw_id]) for t in gpu.tenants if t.raw_id in names]:
                found.append(
                    GpuStatus(
                        *(node, gpu.index, gpu.name, gpu.total_bytes, gpu.other_bytes),
                        *(gpu.verdict, gpu.summed_speed, tuple(tenants)),
                    )
                )
    return tuple(found)


def _tenant(report: TenantReport, job: str, user: str) -> TenantStatus:
    return TenantStatus(
        job,
        user,
        role="infer" if report.infers else "train",
        state=report.state,
        enforcement=report.enforcement,
        share_bytes=report.share_bytes,
        used_bytes=report.used_bytes,
        peak_bytes=report.peak_bytes,
        leased_bytes=report.leased_bytes,
        steps_per_second=report.steps_per_s,
        latency_seconds=report.latency_s,
        budget_seconds=report.budget_s,
    )


def metrics(gpus: Iterable[GpuStatus]) -> Iterator[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"moorage_gpu_{name}", text, labels=["node", "gpu", *labels])

    job = ("slurm_job", "role")
    memory = gauge("memory_bytes", "Of a GPU that has tenants.", "kind")
    summed = gauge("summed_speed", "Of its training jobs together; taking turns gives 1.")
    held = gauge("tenant_bytes", "A job's memory on a GPU.", *job, "kind")
    paused = gauge("tenant_paused", "1 while it is another job's turn.", *job)
    steps = gauge("tenant_steps_per_second", "Of a training job, when it last ran.", *job)
    latency = gauge("tenant_latency_seconds", "Of an inference job's requests.", *job, "kind")
    for gpu in gpus:
        rows: list[tuple[GaugeMetricFamily, tuple[str, ...], float | None]] = [
            (memory, ("total",), gpu.total_bytes),
            (memory, ("other",), gpu.other_bytes),
            (summed, (), gpu.summed_speed),
        ]
        for t in gpu.tenants:
            rows += [
                (held, (t.id, t.role, "share"), t.share_bytes),
                (held, (t.id, t.role, "used"), t.used_bytes),
                (held, (t.id, t.role, "leased"), t.leased_bytes),
                (paused, (t.id, t.role), t.state == "paused"),
                (steps, (t.id, t.role), t.steps_per_second),
                (latency, (t.id, t.role, "p95"), t.latency_seconds),
                (latency, (t.id, t.role, "budget"), t.budget_seconds),
            ]
        for family, labels, value in rows:
            if value is not None:
                family.add_metric([gpu.node, str(gpu.index), *labels], value)
    yield from (memory, summed, held, paused, steps, latency)
