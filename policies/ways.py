"""The best way to make room: by the dynamic program where its model holds, and else by HiGHS."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from moorage.policies.host_bound import least_losses
from moorage.policies.preemption import Candidate, Option, Plan, plan_curve
from moorage.policies.room import SAVE, Host, Room, Solved, Terms, TimeLeft, Way, rounded
from moorage.policies.rough_ways import rough_ways

if TYPE_CHECKING:
    from moorage.policies.program import Program

# A program's size is its hosts plus their jobs. HiGHS is first given the most promising part of a
# large one, and never more than the largest, on which it would overrun its time limit.
_FIRST_SIZE = 1500
_LARGEST_SIZE = 20_000
# Among equal ways, no better one is worth a longer search.
_TIE_S = 1
# HiGHS's curve has a point in each of this many parts of the time allowed, at most.
_CURVE_POINTS = 12


def solve(room: Room, terms: Terms, left_s: TimeLeft, whole_curve: bool) -> Solved:
    """With `whole_curve`, also the best ways for shorter times than the budget."""
    ways: list[Way] = []
    points: list[tuple[int, float]] = []
    bound = terms.cost(0, 0)

    def solved() -> Solved:
        found = (*points, *((way.seconds, way.loss) for way in ways))
        return Solved(min(ways, key=terms.rank, default=None), bound, found)

    if hosts := room.pick(()):
        ways.append(Way.of(hosts, {}, {}))
        return solved()
    if _is_by_whole_jobs(room):
        exact, bound, points = _by_dynamic_program(room, terms, left_s, whole_curve)
        ways.append(exact)
        if _is_proven(ways, bound, terms):
            return solved()
    ways += rough_ways(room, terms)
    least, with_host = least_losses(room, terms)
    bound = max(bound, terms.cost(least, 0))

    for size in (_FIRST_SIZE, _LARGEST_SIZE):
        if _is_proven(ways, bound, terms) or (ways and left_s() <= 0):
            break
        program, beyond = _program(room, terms, with_host, ways, size)
        share = 0.8 if beyond == math.inf else 0.5
        way, within = program.cheapest(
            terms.budget_s, left_s() * share if ways else _TIE_S + left_s()
        )
        ways += filter(None, [way])
        bound = max(bound, min(within, beyond))
        if beyond == math.inf:
            break
    if not ways:
        return solved()
    best = min(ways, key=terms.rank)
    if best.seconds and _is_proven(ways, bound, terms) and left_s() > 0:
        program = _program(room, terms, with_host, ways, _FIRST_SIZE)[0]
        ways += filter(None, [program.quicker(best, min(_TIE_S, left_s() / 2))])
    if whole_curve and left_s() > 0:
        ways += _along_the_curve(room, terms, with_host, ways, left_s)
    return solved()


def neatest(room: Room, terms: Terms, way: Way, left_s: TimeLeft) -> Way:
    """Of the ways that are as cheap and as quick, the best by `Way.ties`."""
    fewest_victims = len(way.victims) <= 1 or _is_by_whole_jobs(room)
    ideal: tuple[int, ...] = (0, 1, room.least_nodes)
    if not room.totals and (freest := room.pick(terms.costs if way.victims else ())):
        ideal = Way.of(freest, {}, {}).ties[1:]
    if (fewest_victims and way.ties[1:] <= ideal) or left_s() <= 0:
        return way
    program = _program(room, terms, least_losses(room, terms)[1], [way], _LARGEST_SIZE)[0]
    return min(filter(None, [way, program.neatest(way, min(_TIE_S, left_s()))]), key=terms.rank)


def _is_proven(ways: Sequence[Way], bound: float, terms: Terms) -> bool:
    return any(terms.cost(way.loss, way.seconds) <= bound * (1 + 1e-9) + 1e-6 for way in ways)


def _is_by_whole_jobs(room: Room) -> bool:
    """Whether any host will do, and each is freed by one job."""
    required = [host for host in room.hosts if host.required]
    named = len(required) == room.least_nodes or not any(host.blockers for host in required)
    plain = all(len(host.blockers) <= 1 and not host.holders for host in room.hosts)
    return plain and named and not room.totals


def _by_dynamic_program(
    room: Room, terms: Terms, left_s: TimeLeft, whole_curve: bool
) -> tuple[Way, float, list[tuple[int, float]]]:
    hosts = [host for host in room.hosts if host.required]
    hosts = hosts if len(hosts) == room.least_nodes else list(room.hosts)
    candidates = [
        Candidate(job, nodes, cost.kill, (Option(SAVE, cost.save_s, cost.save),))
        if (cost := terms.costs[job]).save is not None
        else Candidate(job, nodes, cost.kill)
        for job, nodes in Counter(job for host in hosts for job in host.blockers).items()
    ]
    need = room.least_nodes - sum(not host.blockers for host in hosts)
    # The deadline itself comes first. HiGHS gets what time is left if this does not end.
    kept_s = left_s() / 3
    plans: list[Plan] = []
    bound = 0.0
    for last_only in (True, False):
        curve = plan_curve(
            candidates, need, terms.budget_s, last_only=last_only, in_time=lambda: left_s() > kept_s
        )
        plans += curve.plans
        lows = [
            (p, max(low, curve.bounds[-1]))
            for p, low in zip(curve.plans, curve.bounds, strict=True)
        ]
        bound = max(bound, min(terms.cost(low, plan.seconds) for plan, low in lows))
        if not (whole_curve or terms.delay_price) or all(plan.loss == low for plan, low in lows):
            break
    best = min(
        plans, key=lambda p: (rounded(terms.cost(p.loss, p.seconds)), p.seconds, len(p.victims))
    )
    victims = {victim.id: victim.action for victim in best.victims}
    way = Way.of(room.pick(victims) or (), victims, terms.costs)
    return way, bound, [(plan.seconds, plan.loss) for plan in plans]


def _program(
    room: Room, terms: Terms, with_host: dict[Host, float], ways: Sequence[Way], size: int
) -> tuple["Program", float]:
    """Over the hosts that could match the best of `ways`; and the least cost with any other."""
    # Loading scipy takes half a second, and most plans do without it.
    from moorage.policies.program import TOLERANCE, Program

    best = min(ways, key=terms.rank, default=None)
    most = terms.cost(best.loss, best.seconds) * (1 + 1e-9) + TOLERANCE if best else math.inf
    hosts = dict.fromkeys(best.hosts if best else room.hosts)
    seen = set()
    for host in sorted(room.hosts, key=with_host.__getitem__):
        if (least := terms.cost(with_host[host], 0)) > most:
            break
        if size <= 0 and host not in hosts:
            return Program(room, list(hosts), terms), least
        hosts[host] = None
        if host.holders or (host.blockers, host.switch) not in seen:
            seen.add((host.blockers, host.switch))
            size -= 1 + len(host.jobs)
    return Program(room, list(hosts), terms), math.inf


def _along_the_curve(
    room: Room, terms: Terms, with_host: dict[Host, float], ways: Sequence[Way], left_s: TimeLeft
) -> list[Way]:
    unpriced = Terms(terms.costs, terms.budget_s)
    at_once = [way for way in ways if not way.seconds]
    program = _program(room, unpriced, with_host, at_once, _FIRST_SIZE)[0]
    found: list[Way] = []
    budget_s = terms.budget_s
    while left_s() > 0 and (way := program.cheapest(budget_s, left_s() / 3)[0]):
        found.append(way)
        if not way.seconds:
            break
        budget_s = max(0, way.seconds - max(1, found[0].seconds // _CURVE_POINTS))
    return found
