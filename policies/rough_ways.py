"""Quick, greedy ways to make any room."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from moorage.policies.host_bound import Charges, least_charges, spread
from moorage.policies.needs import Amounts
from moorage.policies.preemption import KILL
from moorage.policies.room import SAVE, Host, Room, Terms, Way

Value = TypeVar("Value")


def rough_ways(room: Room, terms: Terms) -> list[Way]:
    """Greedy, in a few manners. None may be found where several totals must be reached."""
    kills = {job: cost.kill for job, cost in terms.costs.items()}
    even = {name: math.ceil(total / room.least_nodes) for name, total in room.totals.items()}
    ways = []
    for charges in _distinct([least_charges(terms, terms.delay_price), kills]):
        for each in _distinct([charges, spread(room, charges, room.least_nodes)]):
            for units in _distinct([even, {}]):
                if gone := _greedy(room, each, units):
                    ways += _way(room, terms, *gone)
    if not ways and (hosts := room.pick(terms.costs)):
        ways += _way(room, terms, hosts, {job for host in hosts for job in host.jobs})
    return ways


def _distinct(values: Sequence[Value]) -> Iterator[Value]:
    return (value for number, value in enumerate(values) if value not in values[:number])


def _to_evict(host: Host, charges: Charges, gone: Collection[str], units: Amounts) -> list[str]:
    """More jobs, cheap ones first, until the host takes so many units."""
    jobs = [job for job in host.blockers if job not in gone]
    if not host.holders:
        return jobs
    wanted = host.needs.amounts({t: min(n, host.takes_at_most[t]) for t, n in units.items()})
    short = {name: amount - host.free.get(name, 0) for name, amount in wanted.items()}
    left = dict(host.holders)

    def relief(job: str) -> float:
        return sum(min(left[job].get(name, 0), n) / n for name, n in short.items())

    while short := {name: amount for name, amount in short.items() if amount > 0}:
        job = min(filter(relief, left), key=lambda j: -1 if j in gone else charges[j] / relief(j))
        held = left.pop(job)
        short = {name: amount - held.get(name, 0) for name, amount in short.items()}
        jobs += [job] * (job not in gone)
    return jobs


def _greedy(room: Room, charges: Charges, units: Amounts) -> tuple[list[Host], set[str]] | None:
    """Take the host that costs least for what it gives, until there is enough."""
    gone: set[str] = set()
    on = defaultdict(list)
    for number, host in enumerate(room.hosts):
        for job in host.jobs:
            on[job].append(number)

    def offer(number: int) -> tuple[bool, float, int]:
        host = room.hosts[number]
        jobs = _to_evict(host, charges, gone, units)
        share = 1.0
        if room.totals:
            share = room.share(host.takes({j for j in host.jobs if j in gone or j in jobs}) or {})
        return not host.required, sum(charges[job] for job in jobs) / share, number

    offers = sorted(map(offer, range(len(room.hosts))))
    taken: dict[int, Host] = {}
    short = Counter(room.totals)
    while offers and (len(taken) < room.least_nodes or +short):
        number = heapq.heappop(offers)[-1]
        if number not in taken:
            host = taken[number] = room.hosts[number]
            jobs = _to_evict(host, charges, gone, units)
            gone.update(jobs)
            short.subtract(host.takes(gone) or {})
            for other in {other for job in jobs for other in on[job]} - taken.keys():
                heapq.heappush(offers, offer(other))
    hosts = room.pick(gone)
    return (hosts, gone) if hosts else None


def _way(room: Room, terms: Terms, hosts: list[Host], gone: Iterable[str]) -> list[Way]:
    """With the saves that gain most for each second, and with none."""
    costs = terms.costs
    charges = {job: costs[job].kill if (c := costs[job].save) is None else c for job in gone}
    killed = dict.fromkeys(
        room.needed(hosts, sorted(charges, key=lambda j: (-charges[j], j))), KILL
    )
    gains = {j: (costs[j].kill - charges[j]) / costs[j].save_s for j in killed if costs[j].save_s}
    victims, seconds = dict(killed), 0
    for job in sorted(gains, key=lambda job: -gains[job]):
        later_s = seconds + costs[job].save_s
        pays = terms.cost(charges[job], later_s) < terms.cost(costs[job].kill, seconds)
        if pays and later_s <= terms.budget_s:
            victims[job], seconds = SAVE, later_s
    return [Way.of(hosts, victims, costs), Way.of(hosts, killed, costs)]
