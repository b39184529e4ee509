"""Which waiting job should start on which node's GPUs, and which should wait a little.

It follows what Slurm is about to do, start by start, and steps in where another job or another
node is clearly better. Nobody can tell Slurm which GPU of a node to use, so that is predicted.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from statistics import median

import numpy as np

from moorage.policies.gpus.company import (
    Objection,
    Partner,
    Prospect,
    Tenant,
    objection,
    partner,
    speeds_together,
    worth,
)
from moorage.policies.gpus.pairs import Estimates, Pairs, estimate, with_turns
from moorage.policies.gpus.prices import prices

__all__ = [
    "Deferral",
    "Gpu",
    "Partner",
    "Placement",
    "Prospect",
    "Steering",
    "Tenant",
    "Terms",
    "Waiting",
    "steer",
]

# These bound the time of a call, and the requests that it causes.
_MOST_STEPS = 40
_MOST_DEFERRED = 32
_MOST_CANDIDATES = 160
_MOST_KINDS = 40
_MOST_TENANT_KINDS = 160
_MOST_NODES = 16
# In GPUs' worth of work. A smaller gain is within the error of a measurement.
_LEAST_GAIN = 0.02
# What a job's place in the queue is worth when its passes are used up. Unless it is taken a little
# earlier, it gets whichever partner comes next.
_URGENCY = 0.2
# On average a tenant has half of its work left.
_TENANT_WORK = 0.5
_STRANGER = Tenant(-1, "", False, 0)


@dataclass(frozen=True)
class Gpu:
    node: str
    index: int
    model: str
    shards: int
    free_shards: int
    tenants: tuple[Tenant, ...] = ()
    # Whether its node can take a placement now.
    placeable: bool = True
    # Held by jobs that are not among the tenants.
    stranger_shards: int = 0


@dataclass(frozen=True)
class Waiting:
    id: int
    kind: str
    infers: bool
    shards: int
    nodes: frozenset[str]
    model: str | None = None
    # Of an array's pending elements.
    count: int = 1
    passes: int = 0
    deferred_s: float = 0
    work_s: float | None = None


@dataclass(frozen=True)
class Terms:
    # As many jobs as Slurm's own scheduler looks at (default_queue_depth).
    max_passes: int = 100
    max_wait_s: float = 600
    # How many times its latency alone an inference job may take.
    slowdown: float = 1.5
    # Whether Slurm has LL_SHARED_GRES.
    least_loaded: bool = False


@dataclass(frozen=True)
class Placement:
    chosen: Prospect
    # What Slurm would have done: another job on this node, or this job on another.
    instead_of: Prospect
    # In GPUs' worth of priced work. It can be negative: objections and urgency count too.
    gain: float
    # The jobs ahead of it that the node can hold.
    passes: tuple[int, ...]

    @property
    def job(self) -> int:
        return self.chosen.job

    @property
    def node(self) -> str:
        return self.chosen.node


@dataclass(frozen=True)
class Deferral:
    # What Slurm would have done, with the objection to it.
    avoided: Prospect
    # Of max_wait_s. The deferral must end by then.
    left_s: float

    @property
    def job(self) -> int:
        return self.avoided.job


@dataclass(frozen=True)
class Steering:
    placements: tuple[Placement, ...] = ()
    deferrals: tuple[Deferral, ...] = ()


def steer(
    gpus: Sequence[Gpu], waiting: Sequence[Waiting], known: Mapping[str, Pairs], terms: Terms
) -> Steering:
    """`gpus` and `waiting` are in Slurm's order, and `known` is by GPU model.

    A job whose placement is under way belongs among the tenants. An array may get several
    placements, one for each element.
    """
    return _Round(gpus, waiting, known, terms).play()


def landing(gpus: Sequence[Gpu], job: Waiting, least_loaded: bool) -> Gpu | None:
    """The GPU that Slurm gives a job, of those of one node."""
    fitting = (g for g in gpus if g.free_shards >= job.shards and job.model in (None, g.model))
    if least_loaded:
        return max(fitting, key=lambda gpu: gpu.free_shards / gpu.shards, default=None)
    return next(fitting, None)


def _company(gpu: Gpu) -> tuple[Tenant, ...]:
    return (*gpu.tenants, _STRANGER) if gpu.stranger_shards else gpu.tenants


def _as_tenant(job: Waiting) -> Tenant:
    return Tenant(job.id, job.kind, job.infers, job.shards)


class _Round:
    """The machine and the queue, as they will be after the starts foreseen so far."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        waiting: Sequence[Waiting],
        known: Mapping[str, Pairs],
        terms: Terms,
    ) -> None:
        self.gpus, self.waiting, self.known, self.terms = gpus, waiting, known, terms
        self.nodes: dict[str, list[Gpu]] = {}
        for gpu in gpus:
            if gpu.free_shards > 0:
                self.nodes.setdefault(gpu.node, []).append(gpu)
        self.closed = {gpu.node for gpu in gpus if not gpu.placeable}
        self.started: Counter[int] = Counter()
        self.placed: Counter[int] = Counter()
        self.passed: Counter[int] = Counter()
        self.deferrals: dict[int, Deferral] = {}
        self.given_up: set[int] = set()
        self.placements: list[Placement] = []
        self._roomy: dict[tuple[str | None, int], set[str]] = {}
        self._estimates: dict[tuple[str, bool], Estimates] = {}
        self._prices: dict[str, Mapping[str, float]] = {}
        self.rank = {job.id: at for at, job in enumerate(waiting)}
        # The jobs that may not be passed again.
        self.spent = [job for job in waiting if job.passes >= terms.max_passes]
        self.queued = sum(job.count for job in waiting)
        self.candidates = list(islice(filter(self.fits, waiting), _MOST_CANDIDATES))
        usable = frozenset[str]().union(*{job.nodes for job in self.candidates})
        roomy = (gpu for node, gpus in self.nodes.items() if node in usable for gpu in gpus)
        kinds = dict.fromkeys(tenant.kind for gpu in roomy for tenant in gpu.tenants)
        self.in_view = dict.fromkeys(islice(kinds, _MOST_TENANT_KINDS))
        self.in_play = self.in_view.keys() | {job.kind for job in self.candidates}

    def play(self) -> Steering:
        for step in count():
            if (job := next(self.queue(), None)) is None:
                break
            default = next(self.landings(job))
            if step == _MOST_STEPS or not self.sees(default):
                self.give_up(default, "harmful")
                break
            if self.place(job, default):
                continue
            against = self.objection(job, default, wary=False)
            if against and self.may_defer(job, against):
                avoided = self.prospect(job, default, wary=False)
                self.deferrals[job.id] = Deferral(avoided, self.terms.max_wait_s - job.deferred_s)
            elif not (against and self.give_up(default, against)):
                self.start(job, default)
        return Steering(tuple(self.placements), tuple(self.deferrals.values()))

    def queue(self) -> Iterator[Waiting]:
        for job in self.candidates:
            if self.left(job) and job.id not in self.deferrals and self.fits(job):
                yield job

    def sees(self, gpu: Gpu) -> bool:
        return all(tenant.kind in self.in_play for tenant in gpu.tenants)

    def left(self, job: Waiting) -> int:
        return job.count - self.started.get(job.id, 0)

    def passes(self, job: Waiting) -> int:
        return job.passes + self.passed.get(job.id, 0)

    def roomy(self, job: Waiting) -> set[str]:
        need = job.model, job.shards
        if need not in self._roomy:
            nodes = self.nodes.items()
            self._roomy[need] = {node for node, gpus in nodes if landing(gpus, job, False)}
        return self._roomy[need]

    def fits(self, job: Waiting) -> bool:
        return not job.nodes.isdisjoint(self.roomy(job))

    def landings(self, job: Waiting) -> Iterator[Gpu]:
        """One a node, starting with Slurm's choice."""
        roomy = self.roomy(job)
        for node, gpus in self.nodes.items():
            if node in roomy and node in job.nodes:
                yield landing(gpus, job, self.terms.least_loaded) or gpus[0]

    def start(self, job: Waiting, gpu: Gpu) -> None:
        tenants = (*gpu.tenants, _as_tenant(job))
        after = replace(gpu, free_shards=gpu.free_shards - job.shards, tenants=tenants)
        gpus = self.nodes[gpu.node] = [after if g is gpu else g for g in self.nodes[gpu.node]]
        for (model, shards), roomy in self._roomy.items():
            if not any(g.free_shards >= shards and model in (None, g.model) for g in gpus):
                roomy.discard(gpu.node)
        self.started[job.id] += 1
        # A reservation would come before this start, and change where it lands.
        self.closed.add(gpu.node)

    def may_defer(self, job: Waiting, against: Objection) -> bool:
        # A deferred job loses its age, so all that wait may pass it. Turns already keep a harmful
        # pair from losing much, so that is not worth a place in a long queue.
        passing = max(1, self.queued - job.count) if against == "harmful" else 1
        return (
            job.deferred_s < self.terms.max_wait_s
            and self.passes(job) + passing <= self.terms.max_passes
            and len(self.deferrals) < _MOST_DEFERRED
            # Deferring an array would also stop the element that is to start.
            and job.id not in self.started
            and job.id not in self.given_up
        )

    def give_up(self, gpu: Gpu, unavoidable: Objection) -> bool:
        """Drops the deferrals that would only let an equally bad job start there instead."""
        vain = [
            job
            for job, deferral in self.deferrals.items()
            if (deferral.avoided.node, deferral.avoided.gpu) == (gpu.node, gpu.index)
            and deferral.avoided.objection in ("harmful", unavoidable)
        ]
        for job in vain:
            del self.deferrals[job]
        self.given_up.update(vain)
        return bool(vain)

    def place(self, job: Waiting, default: Gpu) -> bool:
        """Places another job on Slurm's node, or Slurm's job on another node, if that is better."""
        if not _company(default):
            return False
        crowded, objected = self.crowded(job), self.objection(job, default)
        options = self.other_jobs(job, default.node) if crowded else []
        if objected or not crowded:
            options += self.other_nodes(job, default.node)
        merits = [(self.merit(*option), option) for option in options if self.sees(option[1])]
        least = -math.inf if objected or not merits else self.merit(job, default) + _LEAST_GAIN
        for merit, (chosen, gpu) in sorted(merits, key=lambda each: -each[0]):
            if merit >= least and not self.objection(chosen, gpu) and self.may_pass(chosen, gpu):
                self.reserve(chosen, gpu, job, default)
                return True
        return False

    def may_pass(self, job: Waiting, gpu: Gpu) -> bool:
        for other in self.spent:
            if self.is_rival(other, gpu.node):
                return self.rank[job.id] <= self.rank[other.id]
        return True

    def reserve(self, chosen: Waiting, gpu: Gpu, job: Waiting, default: Gpu) -> None:
        ahead = self.ahead(chosen, gpu.node)
        passes = tuple(other.id for other in ahead)
        gain = self.gain(chosen, gpu) - self.gain(job, default)
        self.placements.append(
            Placement(self.prospect(chosen, gpu), self.prospect(job, default), gain, passes)
        )
        self.placed[chosen.id] += 1
        self.passed.update(passes)
        if spent := [each for each in ahead if self.passes(each) == self.terms.max_passes]:
            self.spent = sorted(self.spent + spent, key=lambda each: self.rank[each.id])
        self.start(chosen, gpu)
        # While the node is reserved, Slurm fills the others.
        self.nodes[gpu.node] = self.nodes.pop(gpu.node)

    def crowded(self, job: Waiting) -> bool:
        """Whether the room that a job can use will be filled whichever node it takes."""
        nodes = self.roomy(job) & job.nodes
        room = sum(gpu.free_shards for node in nodes for gpu in self.nodes[node])
        for other in self.queue():
            room -= 0 if other.nodes.isdisjoint(nodes) else other.shards * self.left(other)
            if room < 0:
                return True
        return False

    def other_jobs(self, first: Waiting, node: str) -> list[tuple[Waiting, Gpu]]:
        """The first of each sort, up to a job that may not be passed."""
        if node in self.closed:
            return []
        sorts: dict[tuple[str, bool, int, str | None], Waiting] = {}
        for job in self.candidates:
            if node not in job.nodes or not self.left(job):
                continue
            if job.id not in self.deferrals and node in self.roomy(job):
                sorts.setdefault((job.kind, job.infers, job.shards, job.model), job)
            if self.passes(job) >= self.terms.max_passes or len(sorts) == _MOST_KINDS:
                break
        gpus, least_loaded = self.nodes[node], self.terms.least_loaded
        jobs = (job for job in sorts.values() if job is not first)
        return [(job, gpu) for job in jobs if (gpu := landing(gpus, job, least_loaded))]

    def other_nodes(self, job: Waiting, usual: str) -> list[tuple[Waiting, Gpu]]:
        gpus = (g for g in self.landings(job) if g.node != usual and g.node not in self.closed)
        return [(job, gpu) for gpu in sorted(gpus, key=lambda g: len(_company(g)))[:_MOST_NODES]]

    def ahead(self, job: Waiting, node: str) -> list[Waiting]:
        """With those that lack room now: Slurm may be keeping the node for one of them."""
        before = islice(self.waiting, self.rank[job.id])
        return [other for other in before if self.is_rival(other, node)]

    def is_rival(self, job: Waiting, node: str) -> bool:
        """A start that is only foreseen may yet be overtaken, so it makes no difference here."""
        return node in job.nodes and job.count > self.placed.get(job.id, 0)

    def objection(self, job: Waiting, gpu: Gpu, wary: bool = True) -> Objection | None:
        known, slowdown = self.estimates(gpu.model), self.terms.slowdown
        return objection(_company(gpu), _as_tenant(job), gpu.free_shards, known, slowdown, wary)

    def merit(self, job: Waiting, gpu: Gpu) -> float:
        used = min(1, self.passes(job) / max(1, self.terms.max_passes))
        return self.gain(job, gpu) + _URGENCY * used**2

    def gain(self, job: Waiting, gpu: Gpu) -> float:
        known = self.estimates(gpu.model, turns=True)
        priced, before = self.prices(gpu.model), _company(gpu)
        return worth((*before, _as_tenant(job)), known, priced) - worth(before, known, priced)

    def prospect(self, job: Waiting, gpu: Gpu, wary: bool = True) -> Prospect:
        tenants, newcomer = _company(gpu), _as_tenant(job)
        if not tenants:
            return Prospect(job.id, gpu.node, gpu.index, (), 1, 1, None)
        known = self.estimates(gpu.model)
        speeds = speeds_together((*tenants, newcomer), known)
        partners = tuple(partner(tenant, newcomer, known) for tenant in tenants)
        against = self.objection(job, gpu, wary)
        return Prospect(job.id, gpu.node, gpu.index, partners, speeds[-1], sum(speeds), against)

    def estimates(self, model: str, turns: bool = False) -> Estimates:
        if (model, turns) not in self._estimates:
            in_play = chain(self.mix(model), (job.kind for job in self.candidates), self.in_view)
            pairs = self.known.get(model, {})
            self._estimates[model, turns] = estimate(with_turns(pairs) if turns else pairs, in_play)
        return self._estimates[model, turns]

    def mix(self, model: str) -> dict[str, float]:
        """The work of each kind that is soon to be paired on a model."""
        jobs = [job for job in self.candidates if job.model in (None, model)]
        jobs = jobs[: self.terms.max_passes + 1]
        usual_s = median([job.work_s for job in jobs if job.work_s] or [1])
        work: dict[str, float] = defaultdict(float)
        for job in jobs:
            work[job.kind] += (job.work_s or usual_s) * min(job.count, self.terms.max_passes + 1)
        gpus = (gpu for gpu in self.gpus if gpu.model == model)
        for tenant in islice((t for gpu in gpus for t in gpu.tenants), len(jobs)):
            work[tenant.kind] += usual_s * _TENANT_WORK
        return dict(islice(work.items(), _MOST_KINDS))

    def prices(self, model: str) -> Mapping[str, float]:
        if model not in self._prices:
            known, work = self.estimates(model, turns=True), self.mix(model)
            # The mix comes first among the kinds in play.
            speeds = known.hopes[: len(work), : len(work)]
            priced = prices(speeds, np.array(list(work.values()))).tolist()
            usual = median(priced or [1])
            self._prices[model] = defaultdict(lambda: usual, zip(work, priced, strict=True))
        return self._prices[model]
