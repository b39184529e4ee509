"""Replays a queue on shared GPUs: a model of Slurm and of the jobs, around the real policies.

Every job is a training job that counts its steps, and holds half of a GPU's shards.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from moorage.policies.gpus import turns
from moorage.policies.gpus.pairs import Measured, Pairs, learn
from moorage.policies.gpus.steering import Gpu, Tenant, Terms, Waiting, steer

# By kind, then by the kind beside it: the true speed as a share of the speed alone.
Table = dict[str, dict[str, float]]
# shards: Slurm alone. turns: with the node daemon. moorage: with the planner too, knowing nothing
# at first. informed: the same, knowing every pair.
Policy = Literal["shards", "turns", "moorage", "informed"]

MODEL = "gpu"
NOISE = 0.03
TURN_S = 30
PLACEMENT_S = 5
# The longest that an ending job's shards are held for the planner.
EXIT_S = 3
POLL_S = 30
# Nearly all phases only confirm a verdict. After this many in a row, each is twice the last in
# length, up to LONGEST_TURN_S, which makes the replay several times faster.
SETTLED_PHASES = 8
LONGEST_TURN_S = 960


class Job(NamedTuple):
    kind: str
    work_s: float


@dataclass(frozen=True)
class Machine:
    nodes: int = 4
    gpus_a_node: int = 4
    terms: Terms = field(default_factory=Terms)
    every_phase: bool = False


@dataclass
class Outcome:
    makespan_s: float = 0
    busy_s: float = 0
    harmful_s: float = 0
    placements: int = 0
    # From the order in which jobs left the queue, so what a deferral causes counts too.
    most_passes: int = 0
    longest_deferral_s: float = 0
    # What was known when a quarter of the jobs had started.
    known_early: Pairs = field(default_factory=dict)


def shuffled_queue(kinds: Sequence[str], each: int, seed: int) -> list[Job]:
    """Jobs of about a half to one and a half hours, with `each` hours of every kind in all."""
    chance, jobs = random.Random(seed), []
    for kind in kinds:
        lengths = [chance.uniform(0.5, 1.5) for _ in range(each)]
        jobs += [Job(kind, 3600 * each * length / sum(lengths)) for length in lengths]
    chance.shuffle(jobs)
    return jobs


def exclusive_makespan_s(jobs: Sequence[Job], machine: Machine) -> float:
    free_at = [0.0] * (machine.nodes * machine.gpus_a_node)
    for job in jobs:
        heapq.heapreplace(free_at, free_at[0] + job.work_s)
    return max(free_at)


@dataclass
class Device:
    node: str
    index: int
    # The work that each tenant has left, as of `since`.
    left_s: dict[int, float] = field(default_factory=dict)
    speeds: dict[int, float] = field(default_factory=dict)
    since: float = 0
    rota: turns.Rota = field(default_factory=turns.Rota)
    same_verdicts: int = 0
    due: float = math.inf


class Replay:
    def __init__(
        self, table: Table, jobs: Sequence[Job], machine: Machine, policy: Policy, seed: int
    ) -> None:
        self.table, self.jobs, self.machine, self.policy = table, jobs, machine, policy
        self.steered = policy in ("moorage", "informed")
        self.chance = random.Random(f"noise {seed}")
        names = [f"node{number}" for number in range(machine.nodes)]
        self.devices = [Device(n, at) for n in names for at in range(machine.gpus_a_node)]
        anywhere = frozenset(names)
        self.queue = {at: Waiting(at, job.kind, False, 1, anywhere) for at, job in enumerate(jobs)}
        self.known: Pairs = {}
        if policy == "informed":
            self.known = {(a, b): Measured(table[a][b], 100) for a in table for b in table}
        self.filed: set[tuple[int, int]] = set()
        # Slurm starts nothing on a node until then: an exit is held there, or it is reserved.
        self.held_until: dict[str, float] = {}
        self.placed: dict[str, int] = {}
        self.deferred_until: dict[int, float] = {}
        self.starts: list[int] = []
        self.now = self.asked_at = 0.0
        self.poll_at = math.inf
        self.outcome = Outcome()

    def run(self) -> Outcome:
        self.ask_planner()
        self.schedule()
        while True:
            device = min(self.devices, key=lambda device: device.due)
            self.now = min(device.due, self.poll_at, *self.held_until.values())
            if self.now == math.inf:
                break
            if self.now == device.due:
                if not self.step(device):
                    continue
                self.outcome.makespan_s = self.now
                if self.steered and device.node not in self.placed:
                    self.held_until[device.node] = self.now + EXIT_S
                self.ask_planner()
            elif self.now == self.poll_at:
                self.ask_planner()
            self.schedule()
        assert sorted(self.starts) == list(range(len(self.jobs)))
        self.outcome.most_passes = most_passes(self.starts)
        return self.outcome

    def step(self, device: Device, newcomer: int | None = None) -> bool:
        """Ends a GPU's phase and begins the next. Says whether a job has ended."""
        elapsed_s = self.now - device.since
        self.outcome.busy_s += elapsed_s * bool(device.left_s)
        if len(device.speeds) > 1 and sum(device.speeds.values()) < 1:
            self.outcome.harmful_s += elapsed_s
        left_s = {j: s - elapsed_s * device.speeds.get(j, 0) for j, s in device.left_s.items()}
        device.left_s = {job: s for job, s in left_s.items() if s > 1e-6}
        ended = len(device.left_s) < len(left_s)
        if newcomer is not None:
            device.left_s[newcomer] = self.jobs[newcomer].work_s
        running, until = set(device.left_s), math.inf
        if self.policy != "shards":
            self.advance(device)
            running, until = set(device.rota.running), device.rota.until if running else math.inf
        device.speeds = {job: self.speed(job, running - {job}) for job in running}
        ends = (self.now + device.left_s[job] / speed for job, speed in device.speeds.items())
        device.since, device.due = self.now, min([until, *ends])
        return ended

    def speed(self, job: int, beside: set[int]) -> float:
        return self.table[self.jobs[job].kind][self.jobs[beside.pop()].kind] if beside else 1

    def advance(self, device: Device) -> None:
        before = device.rota
        # A phase that was cut short measures nothing.
        measured = device.speeds if self.now >= before.until else {}
        paces = {job: self.chance.gauss(1, NOISE) / speed for job, speed in measured.items()}
        members: turns.Members = dict.fromkeys(device.left_s, "train")
        terms = turns.Terms(TURN_S, self.machine.terms.slowdown)
        rota = turns.advance(before, members, paces, self.now, terms)
        same = rota.verdict == before.verdict and members == before.members
        device.same_verdicts = device.same_verdicts + 1 if same else 0
        if device.same_verdicts > SETTLED_PHASES and not self.machine.every_phase:
            length_s = TURN_S * 2 ** min(device.same_verdicts - SETTLED_PHASES, 10)
            rota = replace(rota, until=self.now + min(length_s, LONGEST_TURN_S))
        device.rota = rota
        if self.policy == "moorage":
            for (job, other), speed in turns.speeds(rota).items():
                if (job, other) not in self.filed:
                    self.filed.add((job, other))
                    kinds = self.jobs[job].kind, self.jobs[other].kind
                    self.known = learn(self.known, *kinds, speed)

    def ask_planner(self) -> None:
        if not self.steered:
            return
        for job, until in self.deferred_until.items():
            if waiting := self.queue.get(job):
                deferred_s = waiting.deferred_s + min(until, self.now) - self.asked_at
                self.queue[job] = replace(waiting, deferred_s=deferred_s)
                self.outcome.longest_deferral_s = max(self.outcome.longest_deferral_s, deferred_s)
        self.asked_at = self.now
        steering = steer(
            self.seen(), [*self.queue.values()], {MODEL: self.known}, self.machine.terms
        )
        for placement in steering.placements:
            assert placement.node not in self.placed
            self.placed[placement.node] = placement.job
            self.take(placement.job)
            self.held_until[placement.node] = self.now + PLACEMENT_S
            self.outcome.placements += 1
            for job in placement.passes:
                self.queue[job] = replace(self.queue[job], passes=self.queue[job].passes + 1)
        self.deferred_until = {d.job: self.now + min(d.left_s, POLL_S) for d in steering.deferrals}
        for job in self.deferred_until:
            # It loses its age, and with it its place.
            self.queue[job] = self.queue.pop(job)
        # A poll can change nothing unless a job is deferred.
        self.poll_at = min(self.deferred_until.values(), default=math.inf)

    def seen(self) -> list[Gpu]:
        coming = {id(self.landing(node)): [job] for node, job in self.placed.items()}
        gpus = []
        for device in self.devices:
            jobs = [*device.left_s, *coming.get(id(device), ())]
            tenants = tuple(Tenant(job, self.jobs[job].kind, False, 1) for job in jobs)
            placeable = device.node not in self.placed
            gpus.append(Gpu(device.node, device.index, MODEL, 2, 2 - len(jobs), tenants, placeable))
        return gpus

    def landing(self, node: str) -> Device | None:
        roomy = [d for d in self.devices if d.node == node and len(d.left_s) < 2]
        if self.machine.terms.least_loaded:
            roomy.sort(key=lambda device: len(device.left_s))
        return roomy[0] if roomy else None

    def schedule(self) -> None:
        """Slurm's part: placed jobs, then the first waiting job on the first node with room."""
        self.held_until = {node: at for node, at in self.held_until.items() if at > self.now}
        for node in dict.fromkeys(device.node for device in self.devices):
            while node not in self.held_until and (device := self.landing(node)):
                ready = (job for job in self.queue if self.deferred_until.get(job, 0) <= self.now)
                if node in self.placed:
                    self.step(device, self.placed.pop(node))
                elif (job := next(ready, None)) is not None:
                    self.take(job)
                    self.step(device, job)
                else:
                    break

    def take(self, job: int) -> None:
        del self.queue[job]
        self.starts.append(job)
        if len(self.starts) == len(self.jobs) // 4:
            self.outcome.known_early = self.known


def most_passes(starts: Sequence[int]) -> int:
    passes: Counter[int] = Counter()
    waiting = list(range(len(starts)))
    for job in starts:
        passes.update(waiting[: waiting.index(job)])
        waiting.remove(job)
    return max(passes.values(), default=0)
