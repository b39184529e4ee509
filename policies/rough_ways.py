"""Quick ways to make any room, and a quick bound on the best. They also tell which hosts matter."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from moorage.policies.needs import Amounts
from moorage.policies.preemption import KILL
from moorage.policies.room import SAVE, Host, Room, Terms, Way

Charges = Mapping[str, float]
Value = TypeVar("Value")


def rough_ways(room: Room, terms: Terms) -> list[Way]:
    """Greedy, in a few manners. None may be found where several totals must be reached."""
    kills = {job: cost.kill for job, cost in terms.costs.items()}
    even = {name: math.ceil(total / room.least_nodes) for name, total in room.totals.items()}
    ways = []
    for charges in _distinct([_least_charges(terms, terms.delay_price), kills]):
        for each in _distinct([charges, _spread(room, charges)]):
            for units in _distinct([even, {}]):
                if gone := _greedy(room, each, units):
                    ways += _way(room, terms, *gone)
    if not ways and (hosts := room.pick(terms.costs)):
        ways += _way(room, terms, hosts, {job for host in hosts for job in host.jobs})
    return ways


def least_losses(room: Room, terms: Terms) -> tuple[float, dict[Host, float]]:
    """A lower bound on the loss of any way, and on that of a way which uses each host."""
    charges = _least_charges(terms, 0)
    shares = _spread(room, charges, room.most_nodes)
    parts = {host: _least_to_use(host, shares) for host in room.hosts}
    cheapest = sorted(parts, key=lambda host: (not host.required, parts[host]))[: room.least_nodes]
    least, among = math.fsum(parts[host] for host in cheapest), set(cheapest)
    dearest = max((parts[host] for host in cheapest if not host.required), default=0)
    with_host = {
        host: max(least + (part - dearest) * (host not in among), _least_to_use(host, charges))
        for host, part in parts.items()
    }
    return max(least, min(with_host.values())), with_host


def _distinct(values: Sequence[Value]) -> Iterator[Value]:
    return (value for number, value in enumerate(values) if value not in values[:number])


def _least_charges(terms: Terms, price: float) -> Charges:
    return {
        job: min(cost.kill, cost.save + price * cost.save_s)
        if cost.save is not None and cost.save_s <= terms.budget_s
        else cost.kill
        for job, cost in terms.costs.items()
    }


def _spread(room: Room, charges: Charges, nodes: int | None = None) -> Charges:
    """A wide job is paid for once, so each host that it frees bears a part."""
    widths = Counter(job for host in room.hosts for job in host.jobs)
    most = nodes or room.least_nodes
    return {job: charge / min(widths[job] or 1, most) for job, charge in charges.items()}


def _least_to_use(host: Host, charges: Charges) -> float:
    """As if jobs could be evicted in part, and only one resource were short."""
    covers = [0.0]
    for name, wanted in host.needs.floor.items() if host.holders else ():
        if (short := wanted - host.free.get(name, 0)) <= 0:
            continue
        helps = [(charges[j], min(h[name], short)) for j, h in host.holders.items() if h.get(name)]
        cover = 0.0
        for charge, amount in sorted(helps, key=lambda pair: pair[0] / pair[1]):
            cover += charge * min(1, max(0, short) / amount)
            short -= amount
        covers.append(cover)
    return sum(charges[job] for job in host.blockers) + max(covers)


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
