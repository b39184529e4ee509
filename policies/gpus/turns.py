"""Which of a GPU's training jobs may run, from how fast each is alone and together. After COLTI.

A rota goes from phase to phase. Each set of jobs that matters is tried once, and again when a job's
pace changes. Only a training job that counts its steps is ever paused.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# train and infer count their steps. Of an unmeasured job it is only known that it is there.
Part = Literal["train", "infer", "unmeasured"]
Members = Mapping[int, Part]
Group = frozenset[int]
Verdict = Literal["alone", "trial", "together", "turns", "yielding"]

# A larger change of pace is the job's own, and makes what was measured with it void.
_DRIFT = 0.25
# The weight of the latest phase in a pace.
_SMOOTHING = 0.25
# Turns cost nothing, so sharing must gain more than a measurement errs.
_LEAST_SUM = 1.02
# After a phase that broke a latency budget, training waits this many times as long. That keeps
# such requests under the 5% that the budget leaves out, and still starves nobody.
_YIELD = 24
# Of a turn. A GPU that could be shared does less while one job is timed alone.
_TRIAL = 1 / 3


@dataclass(frozen=True)
class Terms:
    turn_s: float
    # How many times its latency alone an inference job may take.
    slowdown: float
    # Those that jobs have named. They only loosen the site's, or one could starve its neighbours.
    budgets_s: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rota:
    members: Members = field(default_factory=dict)
    running: Group = frozenset()
    since: float = 0
    until: float = 0
    verdict: Verdict = "alone"
    # For each set of jobs that has run, the seconds a step of each: the mean from one to the next
    # for training, and the 95th percentile of the latency for inference.
    paces: Mapping[Group, Mapping[int, float]] = field(default_factory=dict)
    last_turn: int = -1

    @property
    def paused(self) -> Group:
        return frozenset(self.members) - self.running

    def having(self, part: Part) -> list[int]:
        return sorted(job for job, its in self.members.items() if its == part)

    @property
    def unpaused(self) -> Group:
        return frozenset(self.members) - frozenset(self.having("train"))


def advance(
    rota: Rota, members: Members, paces: Mapping[int, float], now: float, terms: Terms
) -> Rota:
    """Ends the phase, in which `paces` were measured. Call it when it is over or members change."""
    over = bool(over_budget(rota, paces, terms))
    rota = note(rota, members, paces)
    trainers, unpaused, everyone = rota.having("train"), rota.unpaused, frozenset(members)

    def phase(verdict: Verdict, running: Group, length_s: float = terms.turn_s) -> Rota:
        return replace(rota, running=running, since=now, until=now + length_s, verdict=verdict)

    if len(members) <= 1:
        return phase("alone", everyone)
    if over and rota.having("infer"):
        return phase("yielding", unpaused, _YIELD * min(now - rota.since, terms.turn_s))
    if rota.verdict == "yielding" and now < rota.until and rota.having("infer"):
        return replace(rota, running=unpaused)
    for group in _to_try(rota):
        if group not in rota.paces:
            return phase("trial", group, terms.turn_s * _TRIAL)
    total = summed_speed(rota)
    breaks_budget = over_budget(replace(rota, running=everyone), rota.paces[everyone], terms)
    if len(trainers) <= 1 or (total is not None and total >= _LEAST_SUM and not breaks_budget):
        return phase("together", everyone)
    turn = next((job for job in trainers if job > rota.last_turn), trainers[0])
    return replace(phase("turns", unpaused | {turn}), last_turn=turn)


def note(rota: Rota, members: Members, measured: Mapping[int, float]) -> Rota:
    """Only takes in a phase's paces and the new members, as where nobody may be paused."""
    paces = dict(rota.paces)
    counting = [job for job in rota.running if rota.members[job] != "unmeasured"]
    if rota.running and all(job in measured for job in counting):
        before = paces.get(rota.running, {})
        drifted = {
            job
            for job in before
            if rota.members[job] == "train" and abs(measured[job] / before[job] - 1) > _DRIFT
        }
        paces = {group: each for group, each in paces.items() if not group & drifted}
        paces[rota.running] = {
            job: measured[job]
            if job in drifted or job not in before
            else before[job] + _SMOOTHING * (measured[job] - before[job])
            for job in counting
        }
    staying = {job for job, part in members.items() if rota.members.get(job) == part}
    kept = {group: each for group, each in paces.items() if group <= staying}
    return replace(rota, members=members, paces=kept)


def summed_speed(rota: Rota) -> float | None:
    """Of the training jobs together, where taking turns gives 1."""
    trainers, together = rota.having("train"), rota.paces.get(frozenset(rota.members))
    apart = [rota.paces.get(rota.unpaused | {job}, {}).get(job) for job in trainers]
    if len(trainers) < 2 or together is None or None in apart:
        return None
    return sum((pace or 0) / together[job] for job, pace in zip(trainers, apart, strict=True))


def budget_s(rota: Rota, job: int, terms: Terms) -> float | None:
    """None until an inference job's latency without training beside it is known."""
    alone_s = rota.paces.get(rota.unpaused, {}).get(job)
    if alone_s is None:
        return None
    return max(terms.budgets_s.get(job, 0), alone_s * terms.slowdown)


def over_budget(rota: Rota, paces: Mapping[int, float], terms: Terms) -> list[int]:
    """The inference jobs that training is slowing too much. The phase may then end early."""
    if rota.running <= rota.unpaused:
        return []
    budgets = {job: budget_s(rota, job, terms) for job in rota.having("infer")}
    return [job for job, most_s in budgets.items() if most_s and paces.get(job, 0) > most_s]


def speeds(rota: Rota) -> dict[tuple[int, int], float]:
    """For a job and its one neighbour: its speed there, as a share of its speed alone."""
    return {
        (job, other): min(1, rota.paces[frozenset({job})][job] / pace)
        for group, paces in rota.paces.items()
        if len(group) == 2
        for job, pace in paces.items()
        if frozenset({job}) in rota.paces
        for other in group - {job}
    }


def _to_try(rota: Rota) -> Iterator[Group]:
    trainers = rota.having("train")
    if trainers and rota.having("infer"):
        yield rota.unpaused
    if len(trainers) > 1:
        yield from (rota.unpaused | {job} for job in trainers)
    yield frozenset(rota.members)
