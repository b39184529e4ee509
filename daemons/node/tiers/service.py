"""Keeps track of the jobs that have a class, and has their memory placed and their inputs held."""

import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from moorage import numa
from moorage.daemons import audit
from moorage.daemons.node import processes
from moorage.daemons.node.images.source import User
from moorage.daemons.node.tiers.child import Child
from moorage.daemons.node.tiers.holders import Holders
from moorage.daemons.node.tiers.orders import Findings, Orders, Step
from moorage.daemons.node.tiers.records import Input, Records, Standing, Use
from moorage.daemons.node.tiers.summary import summary
from moorage.daemons.site import Site
from moorage.policies.allocation import Allocation, allocation, weights_for
from moorage.policies.tiers import Class, Tiers
from moorage.protocol.cluster import TierReport
from moorage.protocol.packets import Peer

# Memory can come online at any time.
_DISCOVER_S = 10
# The next step, or a workflow's next job, finds the inputs still there.
_HOLD_S = 10
_KEEP_S = 120
# Each is a message to the planner.
_REPORT_S = 5
# Of a job's inputs. Those that are too many to hold are still named in its summary.
_MAX_NAMED = 64


class Service:
    def __init__(self, site: Site, node: str, run_dir: Path) -> None:
        self._site, self._node = site, node
        self._mark = zlib.crc32(bytes(run_dir)) | 1 << 30
        self._records, self._holders = Records(run_dir / "tiers"), Holders()
        self.placer = Child(self._hear)
        self._steps: tuple[Step, ...] = ()
        self._standings: dict[int, Standing] = {}
        self._seen_at: dict[int, float] = {}
        self._summaries: dict[int, str] = {}
        self._discover(time.monotonic())
        self._reports: tuple[TierReport, ...] = ()
        self._reported_at = 0.0

    @property
    def _is_active(self) -> bool:
        return self._site.config.tiers.mode != "off" and len(self._tiers.levels) > 1

    @property
    def _enforces(self) -> bool:
        return self._is_active and self._site.config.tiers.mode == "enforce"

    def reports(self) -> tuple[TierReport, ...]:
        jobs = {step.job for step in self._steps} if self._is_active else ()
        return tuple(report for report in self._reports if report.raw_id in jobs)

    def tend(self) -> None:
        now, site = time.monotonic(), self._site.config
        self._steps = self._records.steps()
        if site is not self._config or (self._steps and now > self._discovered_at + _DISCOVER_S):
            self._discover(now)
        for job in self._records.jobs():
            self._seen_at.setdefault(job, now)
        self._seen_at |= {step.job: now for step in self._steps}
        for job in [job for job, at in self._seen_at.items() if now > at + _KEEP_S]:
            self._records.sweep(job)
            for table in (self._seen_at, self._standings, self._summaries):
                table.pop(job, None)
        recent = [job for job, at in self._seen_at.items() if now < at + _HOLD_S]
        self._holders.tend(recent if self._enforces else ())
        if not self._is_active:
            self.placer.order(None)
            return
        for step in self._steps:
            self._standing(step.job).uses.setdefault(step.kind, Use())
        for job in {step.job for step in self._steps}:
            for wanted in self._standing(job).inputs if self._enforces else ():
                nodes = self._nodes_for(wanted.kind)
                try:
                    self._holders.start(job, wanted, site.tiers.inputs, nodes)
                except OSError as error:
                    facts = {"job": str(job), "error": error.strerror}
                    audit.record("hold-input", "it is due", outcome="failed", fold=True, **facts)
            self._keep(job)
        terms = site.tiers
        self.placer.order(
            Orders(
                self._tiers,
                self._enforces,
                terms.headroom,
                int(terms.migration_rate),
                terms.cpu,
                terms.heat,
                self._mark,
                self._steps,
                self._holders.holding(),
            )
        )

    def step_of(self, peer: Peer) -> Step | None:
        """By the word of the kernel and of Slurm alone, as for a job that checkpoints."""
        for _ in range(2):
            steps = {processes.session_of(s.stepd): s for s in self._steps if s.uid == peer.uid}
            if found := next(
                filter(None, map(steps.get, processes.sessions_above(peer.pid))), None
            ):
                return found
            self.tend()
        return None

    def allocation(self, step: Step, pid: int) -> Allocation | None:
        if not self._is_active:
            return None
        ladder = self._tiers.ladder(*processes.confines(processes.status_of(pid)))
        chosen = allocation(step.kind, self._tiers, ladder, self._weights)
        if chosen:
            audit.record(
                "allocate",
                f"its class is {step.kind}",
                outcome="done" if self._enforces else "observed",
                fold=True,
                job=str(step.job),
                uid=step.uid,
                policy=chosen.mode,
                nodes=",".join(map(str, chosen.nodes)) or None,
            )
        return chosen if self._enforces else None

    def hold(self, step: Step, inputs: Iterable[Input]) -> None:
        if not self._is_active:
            return
        held = self._standing(step.job).inputs
        fresh = {each.path: each for each in inputs if all(each.path != h.path for h in held)}
        if added := list(fresh.values())[: _MAX_NAMED - len(held)]:
            held += added
            self._summaries.pop(step.job, None)
            self.tend()

    def hold_image(self, peer: Peer, user: User, path: bytes) -> None:
        """Programs are read from it once, so it belongs in the slowest tier."""
        if self._is_active and (step := self.step_of(peer)):
            self.hold(step, [Input(*user, "capacity", path)])

    def _discover(self, now: float) -> None:
        self._config, self._discovered_at = self._site.config, now
        self._tiers: Tiers = numa.tiers_of(self._config, self._node)
        if self._enforces and self._config.tiers.set_weights:
            self._set_weights(weights_for(self._tiers))
        self._weights = numa.weights()

    def _set_weights(self, wanted: dict[int, int]) -> None:
        current = numa.weights()
        if not current or wanted.items() <= current.items():
            return
        error = None
        try:
            for node, weight in wanted.items():
                Path("/", numa.WEIGHTS, f"node{node}").write_text(str(weight))
        except OSError as fault:
            error = fault.strerror
        audit.record(
            "set-weights",
            "tiers.set_weights",
            outcome="failed" if error else "done",
            fold=True,
            weights=" ".join(f"{node}:{weight}" for node, weight in wanted.items()),
            error=error,
        )

    def _nodes_for(self, kind: Class) -> tuple[int, ...]:
        """Where an input is read to. The placer then moves it up, as far as its class has room."""
        return self._tiers.levels[-1 if kind == "capacity" else 1]

    def _standing(self, job: int) -> Standing:
        if job not in self._standings:
            self._standings[job] = self._records.standing(job)
        return self._standings[job]

    def _keep(self, job: int) -> None:
        standing = self._standing(job)
        sayings = self._holders.sayings(job, standing.inputs if self._enforces else ())
        text = summary(self._node, standing, self._enforces, sayings)
        if text != self._summaries.get(job):
            self._records.keep(job, standing, text)
            self._summaries[job] = text

    def _hear(self, findings: Findings) -> None:
        reports = []
        for report in findings.jobs:
            if report.raw_id not in self._seen_at:
                continue
            use = self._standing(report.raw_id).uses.setdefault(report.kind, Use())
            use.migrations += report.migrations
            # Its latest placement counts, unless it has shrunk.
            use.most_bytes = max(use.most_bytes, sum(report.tier_bytes))
            if sum(report.tier_bytes) >= 0.98 * use.most_bytes:
                use.peak = report.tier_bytes
            use.peak_swapped_bytes = max(use.peak_swapped_bytes, report.swapped_bytes)
            reports.append(msgspec.structs.replace(report, migrations=use.migrations))
            self._keep(report.raw_id)
        for moved in findings.moved:
            audit.record(
                "migrate",
                moved.reason,
                outcome="done" if self._enforces else "observed",
                fold=True,
                job=str(moved.job),
                to_node=moved.target,
                moved_bytes=moved.size_bytes if self._enforces else None,
                bytes=None if self._enforces else moved.size_bytes,
                heat=findings.heat,
            )
        now = time.monotonic()
        if now > self._reported_at + _REPORT_S or len(reports) != len(self._reports):
            self._reports, self._reported_at = tuple(reports), now
