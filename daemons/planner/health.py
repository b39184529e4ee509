"""What is wrong, for `moorage status`, and how things stand, for Prometheus."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moorage.daemons import audit
from moorage.daemons.planner import memory
from moorage.daemons.planner.exporter import Exporter
from moorage.daemons.planner.gpus import tenants
from moorage.daemons.planner.reports import Reports
from moorage.daemons.planner.state import Journal
from moorage.daemons.planner.survey import Survey
from moorage.daemons.site import Site
from moorage.protocol.cluster import Vitals
from moorage.slurm.values import hostlist
from moorage.units import printable

Kind = Literal[
    "config_rejected",
    "restart_needed",
    "state_file",
    "audit",
    "metrics",
    "nodes_missing",
    "nodes_off",
    "rules_ignored",
    "tiers",
    "gpus",
]
# Of the different things that nodes say, so that a broken cluster still fits on a screen.
_MOST_NAMED = 3


class Health(Collector):
    """A scrape asks nothing of Slurm: it sees the cluster as the last step left it."""

    def __init__(self, site: Site, journal: Journal, reports: Reports, exporter: Exporter) -> None:
        self._site, self._journal, self._reports = site, journal, reports
        self._exporter = exporter
        self._version = _version()
        self._busy: frozenset[str] = frozenset()
        self._urgent = {"waiting": 0, "late": 0}
        self._ignores_rules = False
        self._names: memory.Names = {}

    def note(self, survey: Survey | None) -> None:
        """None while the planner does not look."""
        jobs = survey.jobs.values() if survey else ()
        late = [
            survey.now > survey.deadline_of(job)
            for job in jobs
            if survey and job.request.urgent_s is not None
            if job.state == "PENDING" and not job.held
        ]
        self._names = memory.names_of(jobs)
        self._busy = survey.busy_nodes if survey else frozenset()
        self._urgent = {"waiting": late.count(False), "late": late.count(True)}
        self._ignores_rules = survey is not None and survey.ignores_rules

    def problems(self, survey: Survey) -> tuple[str, ...]:
        found = self._problems(survey.busy_nodes, survey.ignores_rules, named=True)
        return tuple(text for _, text in found)

    def _problems(
        self, busy: frozenset[str], ignores_rules: bool, named: bool
    ) -> Iterator[tuple[Kind, str]]:
        site, vitals = self._site, self._reports.vitals()
        # Folding a thousand names takes time that a scrape need not spend.
        names = hostlist if named else lambda nodes: ""

        def by_saying(saying: Callable[[Vitals], str]) -> list[tuple[str, str]]:
            groups = _grouped(vitals, saying)
            return [(names(nodes), said) for said, nodes in groups[:_MOST_NAMED]]

        kept = "the last reload failed, so the old configuration stays"
        if site.fault:
            yield "config_rejected", f"on the planner {kept}: {site.fault}"
        for nodes, said in by_saying(lambda each: each.config_fault):
            yield "config_rejected", f"on {nodes} {kept}: {said}"
        if site.needs_restart:
            yield "restart_needed", f"restart the planner to change {', '.join(site.needs_restart)}"
        for nodes, said in by_saying(lambda each: ", ".join(each.needs_restart)):
            yield "restart_needed", f"restart the node daemon on {nodes} to change {said}"
        if fault := self._journal.fault:
            yield "state_file", fault
        if fault := audit.trail.fault:
            yield "audit", f"on the planner {fault}"
        for nodes, said in by_saying(lambda each: each.audit_fault):
            yield "audit", f"on {nodes} {said}"
        for nodes, said in by_saying(lambda each: each.tier_fault):
            yield "tiers", f"memory tiers on {nodes}: {said}"
        for nodes, said in by_saying(lambda each: each.gpu_fault):
            yield "gpus", f"shared GPUs on {nodes} are not watched: {said}"
        if fault := self._exporter.fault:
            yield "metrics", fault
        if silent := busy - self._reports.connected():
            unasked = "jobs there cannot be asked to save"
            yield "nodes_missing", f"no node daemon on {names(silent)}: {unasked}"
        off = [node for node, each in vitals.items() if not each.enabled]
        if off and site.config.cluster.enabled:
            idle = "so they start no flushers and stage no images"
            yield "nodes_off", f"cluster.enabled is false in the file on {names(off)}, {idle}"
        if ignores_rules:
            rules = "[[urgent]] rules by account or QOS"
            yield "rules_ignored", f"{rules} are ignored without AccountingStorageEnforce"

    def collect(self) -> Iterator[Metric]:
        config, connected = self._site.config, self._reports.connected()
        info = GaugeMetricFamily("moorage_info", "Always 1.", labels=["version", "mode"])
        info.add_metric([self._version, config.preemption.mode], 1)
        yield info
        yield GaugeMetricFamily(
            "moorage_enabled", "0 while the off switch is thrown.", config.cluster.enabled
        )
        found = {kind for kind, _ in self._problems(self._busy, self._ignores_rules, named=False)}
        problems = {kind: kind in found for kind in get_args(Kind)}
        yield _gauge("moorage_problem", "1 while `moorage status` reports it.", "kind", problems)
        nodes = {"connected": len(connected), "missing": len(self._busy - connected)}
        yield _gauge("moorage_nodes", "Node daemons; missing ones have jobs.", "state", nodes)
        yield _gauge("moorage_urgent_jobs", "Urgent jobs that pend.", "state", self._urgent)
        vitals = self._reports.vitals().values()
        pools = {
            "serving": [pool for each in vitals for pool in each.pools],
            "behind": [pool for each in vitals for pool in each.pools_behind],
        }
        counts = {state: len(each) for state, each in pools.items()}
        yield _gauge("moorage_flushers", "Flushers on connected nodes.", "state", counts)
        sizes = {state: sum(each) for state, each in pools.items()}
        yield _gauge("moorage_pool_bytes", "The most that their pools may hold.", "state", sizes)
        yield self._actions()
        yield from memory.metrics(memory.by_job(self._reports.tiers(), self._names))
        yield from tenants.metrics(tenants.by_gpu(self._reports.gpus(), self._names))

    def _actions(self) -> Metric:
        family = CounterMetricFamily(
            "moorage_actions", "Actions, as in audit lines.", labels=["daemon", "action", "outcome"]
        )
        for daemon, actions, counts in (
            ("planner", audit.PlannerAction, audit.trail.counts()),
            ("node", audit.NodeAction, self._reports.actions()),
        ):
            for action in get_args(actions):
                for outcome in get_args(audit.Outcome):
                    family.add_metric([daemon, action, outcome], counts.get((action, outcome), 0))
        return family


def _version() -> str:
    try:
        return metadata.version("moorage")
    except metadata.PackageNotFoundError:
        return "unknown"


def _grouped(
    vitals: Mapping[str, Vitals], saying: Callable[[Vitals], str]
) -> list[tuple[str, list[str]]]:
    """What most nodes say comes first."""
    groups = defaultdict(list)
    for node, each in vitals.items():
        if said := saying(each):
            groups[printable(said, 500)].append(node)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for value, number in values.items():
        family.add_metric([value], number)
    return family
