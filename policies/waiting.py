"""How long to wait for jobs that end by themselves, which costs time and no work."""

import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from moorage.policies.obstacles import Obstacles, Shortfall
from moorage.policies.room import Room, Terms, TimeLeft, Way, rounded
from moorage.policies.ways import neatest, solve


@dataclass(frozen=True)
class Outcome:
    obstacles: Obstacles
    # Once the jobs that end within `terms.wait_s` are gone.
    room: Room
    terms: Terms
    waits_s: Mapping[str, int]
    way: Way
    awaited: tuple[str, ...]
    bound: float
    # Seconds and loss of every way found: by the time for saving, and by the time in all.
    by_saving: tuple[tuple[int, float], ...]
    points: tuple[tuple[int, float], ...] = ()

    @property
    def seconds(self) -> int:
        return max([self.way.seconds, *(self.waits_s[job] for job in self.awaited)])

    @property
    def cost(self) -> float:
        return self.way.loss + self.terms.delay_price * self.seconds

    @property
    def rank(self) -> tuple[float, ...]:
        return rounded(self.cost), self.seconds, self.way.seconds, *self.way.ties


def best_wait(
    obstacles: Obstacles,
    terms: Terms,
    waits_s: Mapping[str, int],
    left_s: TimeLeft,
    whole_curve: bool,
) -> Outcome | Shortfall:
    """Tries the longest wait and none, and then halves each span that could hold a better one."""
    waits_s = {
        job: s for job in obstacles.jobs if (s := waits_s.get(job, -1)) in range(terms.budget_s + 1)
    }
    steps_s = sorted({0, *waits_s.values()})
    tried: dict[int, Outcome | Shortfall] = {}

    def attempt(step: int, share: float) -> None:
        kept_s = left_s() * (1 - share)
        waited = replace(terms, wait_s=steps_s[step])
        tried[step] = _after(obstacles, waited, waits_s, lambda: left_s() - kept_s, whole_curve)

    def at_best(low: int, high: int) -> tuple[float, ...]:
        """The rank that a wait between these two steps could have."""
        longer = tried[high]
        if isinstance(longer, Shortfall):
            return (math.inf,)
        cost = longer.terms.cost(longer.way.loss, longer.way.seconds)
        sooner_s = steps_s[high] - steps_s[low + 1]
        saving_s = 0 if terms.delay_price else longer.way.seconds
        return (
            rounded(cost - terms.delay_price * sooner_s),
            max(steps_s[low + 1], saving_s),
            saving_s,
        )

    def differ(low: int, high: int) -> bool:
        curves = [getattr(tried.get(step), "by_saving", None) for step in (low, high)]
        return curves[0] != curves[1]

    def found() -> list[Outcome]:
        return [outcome for outcome in tried.values() if isinstance(outcome, Outcome)]

    last = len(steps_s) - 1
    attempt(last, 0.6 if last else 1)
    if not found():
        return tried[last]
    # A span is the steps between its two ends; the one below the first stands for no step.
    spans = [(at_best(-1, last), -1, last)] if last else []
    untried = []
    while spans:
        hope, low, high = heapq.heappop(spans)
        hopeful = hope < min(each.rank[:3] for each in found())
        if left_s() <= 0 or not (hopeful or (whole_curve and differ(low, high))):
            untried.append((low, high))
        else:
            middle = (low + high) // 2 if low >= 0 else 0
            attempt(middle, 0.5)
            for span in ((low, middle), (middle, high)):
                if span[1] - span[0] > 1:
                    heapq.heappush(spans, (at_best(*span), *span))

    bounds = [outcome.bound for outcome in found()]
    for low, high in untried:
        if isinstance(longer := tried[high], Outcome):
            bounds.append(longer.bound - terms.delay_price * (steps_s[high] - steps_s[low + 1]))
    points = tuple(point for outcome in found() for point in outcome.points)
    # A longer wait can do all that a shorter one can, so its bound holds for that too.
    floor = found()[0].bound - terms.delay_price * steps_s[last]
    best = min(found(), key=lambda outcome: outcome.rank)
    return replace(best, bound=max(floor, min(bounds)), points=points)


def neaten(outcome: Outcome, left_s: TimeLeft) -> Outcome:
    way = neatest(outcome.room, outcome.terms, outcome.way, left_s)
    if way is outcome.way:
        return outcome
    awaited = _awaited(outcome.obstacles, outcome.terms, outcome.waits_s, way)
    return min(outcome, replace(outcome, way=way, awaited=awaited), key=lambda each: each.rank)


def _after(
    obstacles: Obstacles,
    terms: Terms,
    waits_s: Mapping[str, int],
    left_s: TimeLeft,
    whole_curve: bool,
) -> Outcome | Shortfall:
    room = obstacles.room(terms.costs, _ended(terms, waits_s))
    if isinstance(room, Shortfall):
        return room
    solved = solve(room, terms, left_s, whole_curve)
    if solved.best is None:
        return obstacles.shortfall(len(room.hosts), terms.costs, " and ".join(room.totals))
    awaited = _awaited(obstacles, terms, waits_s, solved.best)
    outcome = Outcome(
        obstacles, room, terms, waits_s, solved.best, awaited, solved.bound, solved.points
    )
    points = [(max(seconds, terms.wait_s), loss) for seconds, loss in solved.points]
    return replace(outcome, points=(*points, (outcome.seconds, solved.best.loss)))


def _ended(terms: Terms, waits_s: Mapping[str, int]) -> set[str]:
    return {job for job, wait_s in waits_s.items() if wait_s <= terms.wait_s}


def _awaited(
    obstacles: Obstacles, terms: Terms, waits_s: Mapping[str, int], way: Way
) -> tuple[str, ...]:
    """Of the jobs that will have ended, those that the way needs gone."""
    if not (ended := _ended(terms, waits_s)):
        return ()
    room = obstacles.room_on([host.name for host in way.hosts], ended | way.victims.keys())
    there = {job for host in room.hosts for job in host.jobs} & ended
    latest_first = sorted(there, key=lambda job: (-waits_s[job], job))
    return tuple(room.needed(room.hosts, latest_first, beside=way.victims))
