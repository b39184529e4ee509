"""Any room as an integer program, for HiGHS."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from moorage.policies.preemption import KILL
from moorage.policies.room import SAVE, Host, Room, Terms, Way

# Variable to coefficient.
Sum = Mapping[int, float]
Rule = tuple[Sum, float, float]

# HiGHS's own tolerances, within which two costs are equal.
TOLERANCE = 1e-6
_INFEASIBLE = 2


class Program:
    """Over some of a room's hosts. Hosts that are alike share one variable, their count."""

    def __init__(self, room: Room, hosts: Sequence[Host], terms: Terms) -> None:
        self._room, self._terms = room, terms
        self._upper: list[float] = []
        self._whole: list[bool] = []
        self._rules: list[Rule] = []
        self._widths = Counter(job for host in hosts for job in host.jobs)
        self._actions = {job: self._victim(job) for job in self._widths}
        self._units: dict[str, dict[int, float]] = {name: {} for name in room.totals}

        alike = defaultdict(list)
        for host in hosts:
            size = host.name if host.holders else [host.takes_at_most[t] for t in room.totals]
            alike[host.blockers, host.switch, host.asleep, host.required, str(size)].append(host)
        self._groups = {self._group(group): group for group in alike.values()}
        self._rules.append((dict.fromkeys(self._groups, 1), room.least_nodes, room.most_nodes))
        self._rules += [(self._units[name], n, math.inf) for name, n in room.totals.items()]

        self._loss: dict[int, float] = {}
        self._seconds: dict[int, float] = {}
        for job, actions in self._actions.items():
            cost = terms.costs[job]
            self._loss[actions[KILL]] = cost.kill
            if SAVE in actions:
                self._loss[actions[SAVE]], self._seconds[actions[SAVE]] = (
                    cost.save or 0,
                    cost.save_s,
                )
        delay = self._variable(math.inf, whole=False)
        self._rules.append(({**self._seconds, delay: -1}, -math.inf, 0))
        self._rules.append(({delay: 1}, terms.wait_s, math.inf))
        self._cost = {**self._loss, delay: terms.delay_price}

    def cheapest(self, budget_s: int, limit_s: float) -> tuple[Way | None, float]:
        """The best way found in the time, and a lower bound on the cost of any."""
        return self._solve(self._cost, [(self._seconds, 0, budget_s)], limit_s)

    def quicker(self, way: Way, limit_s: float) -> Way | None:
        """The quickest that costs no more."""
        return self._solve(self._seconds, self._as_good_as(way, way.seconds - 1), limit_s)[0]

    def neatest(self, way: Way, limit_s: float) -> Way | None:
        """The best by `Way.ties` of those that are as cheap and as quick."""
        switches = defaultdict(list)
        for count, group in self._groups.items():
            switches[group[0].switch].append(count)
        rules = self._as_good_as(way, way.seconds)
        # Each weight outweighs all that come after it.
        nodes = self._room.most_nodes
        per_switch = nodes - self._room.least_nodes + 1
        per_sleeper = per_switch * min(len(switches), nodes)
        sleepers = sum(len(group) for group in self._groups.values() if group[0].asleep)
        aim: dict[int, float] = dict.fromkeys(self._loss, per_sleeper * (min(sleepers, nodes) + 1))
        aim |= {count: 1 + per_sleeper * group[0].asleep for count, group in self._groups.items()}
        for counts in switches.values():
            used = self._variable(1)
            aim[used] = per_switch
            rules += [({count: 1, used: -self._upper[count]}, -math.inf, 0) for count in counts]
        return self._solve(aim, rules, limit_s)[0]

    def _as_good_as(self, way: Way, seconds: int) -> list[Rule]:
        cost = self._terms.cost(way.loss, way.seconds)
        return [(self._cost, 0, cost * (1 + 1e-11) + TOLERANCE), (self._seconds, 0, seconds)]

    def _variable(self, upper: float, whole: bool = True) -> int:
        self._upper.append(upper)
        self._whole.append(whole)
        return len(self._upper) - 1

    def _victim(self, job: str) -> dict[str, int]:
        cost, actions = self._terms.costs[job], {KILL: self._variable(1)}
        if cost.save is not None and cost.save_s <= self._terms.budget_s:
            actions[SAVE] = self._variable(1)
            self._rules.append((dict.fromkeys(actions.values(), 1), 0, 1))
        return actions

    def _gone(self, job: str, times: float = 1) -> dict[int, float]:
        return dict.fromkeys(self._actions[job].values(), times)

    def _group(self, group: Sequence[Host]) -> int:
        host, size = group[0], min(len(group), self._room.most_nodes)
        count = self._variable(size)
        if host.required:
            self._rules.append(({count: 1}, len(group), math.inf))
        self._rules += [({**self._gone(j, size), count: -1}, 0, math.inf) for j in host.blockers]
        if host.holders:
            self._shared(host, count)
        else:
            for name, units in self._units.items():
                units[count] = host.takes_at_most[name]
        return count

    def _shared(self, host: Host, used: int) -> None:
        # A job makes room here only as far as the host is used, or the relaxation would be weak.
        helps = {}
        for job in host.holders:
            helps[job] = self._gone(job)
            if self._widths[job] > 1:
                part = self._variable(1, whole=False)
                self._rules.append(({**helps[job], part: -1}, 0, math.inf))
                helps[job] = {part: 1}
            self._rules.append(({**helps[job], used: -1}, -math.inf, 0))

        def freed(resource: str, most: float = math.inf) -> dict[int, float]:
            return {
                variable: min(held[resource], most)
                for job, held in host.holders.items()
                if held.get(resource)
                for variable in helps[job]
            }

        for resource, wanted in host.needs.floor.items():
            if (short := wanted - host.free.get(resource, 0)) > 0:
                self._rules.append(({**freed(resource, short), used: -short}, 0, math.inf))
        for name, total in self._units.items():
            units = self._variable(host.takes_at_most[name])
            total[units] = 1
            self._rules.append(({used: host.takes_at_most[name], units: -1}, 0, math.inf))
            for rate in host.needs.rates[name]:
                taken = {units: -rate.each}
                if rate.each % rate.grain:
                    grains = self._variable(math.inf)
                    self._rules.append(({**taken, grains: rate.grain}, 0, math.inf))
                    taken = {grains: -rate.grain}
                there = {**freed(rate.resource), used: host.free.get(rate.resource, 0)}
                self._rules.append(({**there, **taken}, 0, math.inf))

    def _solve(self, aim: Sum, more: Sequence[Rule], limit_s: float) -> tuple[Way | None, float]:
        sums, lower, upper = zip(*self._rules, *more, strict=True)
        rows = np.repeat(np.arange(len(sums), dtype=np.int32), [len(each) for each in sums])
        columns = np.array([variable for each in sums for variable in each], dtype=np.int32)
        values = np.array([value for each in sums for value in each.values()], dtype=np.float64)
        matrix = csr_array((values, (rows, columns)), shape=(len(sums), len(self._upper)))
        objective = np.zeros(len(self._upper))
        objective[list(aim)] = list(aim.values())
        result = milp(
            objective,
            integrality=np.array(self._whole),
            bounds=Bounds(0, np.array(self._upper)),
            constraints=LinearConstraint(matrix, np.array(lower), np.array(upper)),
            options={"mip_rel_gap": 0, "presolve": False, "time_limit": max(limit_s, 0.01)},
        )
        if result.x is None:
            return None, math.inf if result.status == _INFEASIBLE else 0
        return self._way(result.x.round().astype(int).tolist()), result.mip_dual_bound or 0

    def _way(self, values: Sequence[int]) -> Way | None:
        hosts = [host for count, group in self._groups.items() for host in group[: values[count]]]
        chosen = {
            job: action
            for job, actions in self._actions.items()
            for action, variable in actions.items()
            if values[variable]
        }
        # Nobody is evicted on the strength of floating point alone.
        if not self._room.is_enough(hosts, chosen):
            return None
        hosts = min(
            filter(None, [hosts, self._room.pick(chosen)]),
            key=lambda each: Way(tuple(each), {}, 0, 0).ties,
        )
        dearest = sorted(chosen, key=lambda job: -self._loss[self._actions[job][chosen[job]]])
        victims = {job: chosen[job] for job in self._room.needed(hosts, dearest)}
        way = Way.of(hosts, victims, self._terms.costs)
        return way if way.seconds <= self._terms.budget_s else None
