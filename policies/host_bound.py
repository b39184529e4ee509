"""Lower bounds on what it loses to make room, by which hosts are ranked and ruled out.

Each host is priced by itself: it bears a part of each wide job, and may evict fractions of jobs.
"""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from moorage.policies.choices import Floats
from moorage.policies.room import Host, Room, Terms

Charges = Mapping[str, float]

# A host's units of a total are priced at no more than this many levels.
_LEVELS = 32
_HALVINGS = 40


def least_losses(room: Room, terms: Terms) -> tuple[float, dict[Host, float]]:
    """For any way, and for a way that uses each host."""
    charges = least_charges(terms, 0)
    shares = spread(room, charges, room.most_nodes)
    parts = np.array([_least_to_use(host, shares) for host in room.hosts])
    with_host = _with_each(room, parts)
    for total in room.totals:
        with_host = np.maximum(with_host, _for_total(room, total, shares))
    if shares != charges:
        with_host = np.maximum(with_host, [_least_to_use(host, charges) for host in room.hosts])
    return float(with_host.min()), dict(zip(room.hosts, with_host.tolist(), strict=True))


def least_charges(terms: Terms, delay_price: float) -> Charges:
    return {
        job: min(cost.kill, cost.save + delay_price * cost.save_s)
        if cost.save is not None and cost.save_s <= terms.budget_s
        else cost.kill
        for job, cost in terms.costs.items()
    }


def spread(room: Room, charges: Charges, most_nodes: int) -> Charges:
    """A wide job is paid for once, so each host that it frees bears a part."""
    widths = Counter(job for host in room.hosts for job in host.jobs)
    return {job: charge / min(widths[job] or 1, most_nodes) for job, charge in charges.items()}


def _best_hosts(room: Room, values: Floats) -> tuple[list[int], int]:
    """The hosts in order of merit, and how many of them give the least sum."""
    required = np.array([host.required for host in room.hosts])
    count = np.count_nonzero(required | (values < 0))
    order = np.lexsort((values, ~required)).tolist()
    return order, min(max(int(count), room.least_nodes), room.most_nodes)


def _with_each(room: Room, values: Floats) -> Floats:
    """The least sum of the values of an allowed set of hosts that has each one."""
    order, count = _best_hosts(room, values)
    last = values[order[count - 1]]
    # Another host takes the place of the last, or joins it.
    displaced = last if count == room.most_nodes else max(last, 0)
    extra = np.maximum(values - displaced, 0)
    extra[order[:count]] = 0
    return np.asarray(math.fsum(values[order[:count]]) + extra)


def _for_total(room: Room, total: str, shares: Charges) -> Floats:
    """The total is replaced by a reward for each unit, the one that gives the highest bound."""
    levels = min(_LEVELS, max(host.takes_at_most[total] for host in room.hosts))
    # Each level is a span of units, which costs as its first and gives as much as its last.
    most = np.array([host.takes_at_most[total] for host in room.hosts])
    edges = -(-most[:, None] * np.arange(levels + 1) // levels)
    units = edges[:, 1:]
    costs = np.array(
        [
            _least_for_units(host, total, firsts, shares)
            for host, firsts in zip(room.hosts, np.minimum(edges[:, :-1] + 1, units), strict=True)
        ]
    )
    low, high = 0.0, float(costs.max()) + 1
    for _ in range(_HALVINGS):
        reward = math.sqrt(low * high) if low else high / 16
        net = costs - reward * units
        level = net.argmin(axis=1)[:, None]
        order, count = _best_hosts(room, np.take_along_axis(net, level, 1)[:, 0])
        if np.take_along_axis(units, level, 1)[order[:count]].sum() < room.totals[total]:
            low = reward
        else:
            high = reward
    bound = _with_each(room, (costs - high * units).min(axis=1)) + high * room.totals[total]
    # Less the rounding of these large terms.
    return bound - 1e-12 * high * room.totals[total]


def _least_for_units(host: Host, total: str, units: Floats, charges: Charges) -> Floats:
    cover = np.zeros(len(units))
    for rate in host.needs.rates[total] if host.holders else ():
        helps = [
            (charges[j], h[rate.resource]) for j, h in host.holders.items() if h.get(rate.resource)
        ]
        short = np.ceil(units * rate.each / rate.grain) * rate.grain - host.free.get(
            rate.resource, 0
        )
        if helps and short[-1] > 0:
            helps.sort(key=lambda pair: pair[0] / pair[1])
            paid, freed = np.cumsum([(0, 0), *helps], axis=0).T
            # However little is short, one whole job goes.
            least = min(helps)[0] * (short > 0)
            cover = np.maximum(cover, np.maximum(np.interp(short, freed, paid), least))
    cover += sum(charges[job] for job in host.blockers)
    return np.maximum(cover, _least_to_use(host, charges))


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
