"""The nodes that an urgent job could have, what stands in its way on each, and what is enough."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from moorage.policies.needs import Amounts, Needs

SAVE = "save"

# The seconds of planning that are left. A caller with no clock gives a constant.
TimeLeft = Callable[[], float]


@dataclass(frozen=True)
class Cost:
    """Of one victim. It saves only if that loses less than a kill."""

    kill: float
    save: float | None = None
    save_s: int = 0


@dataclass(frozen=True, eq=False)
class Host:
    """A node that can be used, if enough of its jobs go."""

    name: str
    needs: Needs
    # The jobs that must go, and what is free then.
    blockers: tuple[str, ...]
    free: Amounts
    # Those whose going would make more room, with what each holds.
    holders: Mapping[str, Amounts] = field(default_factory=dict)
    switch: str = ""
    asleep: bool = False
    required: bool = False

    @property
    def jobs(self) -> tuple[str, ...]:
        return (*self.blockers, *self.holders)

    @cached_property
    def takes_at_most(self) -> Amounts:
        return self.takes(set(self.jobs)) or {}

    def takes(self, gone: Collection[str]) -> Amounts | None:
        if any(job not in gone for job in self.blockers):
            return None
        free = dict(self.free)
        for job, held in self.holders.items():
            if job in gone:
                for name, amount in held.items():
                    free[name] = free.get(name, 0) + amount
        return self.needs.takes(free)


@dataclass(frozen=True)
class Room:
    hosts: tuple[Host, ...]
    least_nodes: int
    most_nodes: int
    # Those that not just any `least_nodes` hosts would reach.
    totals: Amounts

    def is_enough(self, hosts: Sequence[Host], gone: Collection[str]) -> bool:
        units = [host.takes(gone) for host in hosts]
        return (
            None not in units
            and self.least_nodes <= len(hosts) <= self.most_nodes
            and sum(host.required for host in hosts) == sum(host.required for host in self.hosts)
            and all(sum(u[name] for u in units if u) >= n for name, n in self.totals.items())
        )

    def share(self, units: Amounts) -> float:
        """How far these units go towards the job."""
        shares = (units[name] / total for name, total in self.totals.items())
        return min(shares, default=1 / self.least_nodes)

    def pick(self, gone: Collection[str]) -> list[Host] | None:
        """Among the hosts that are then free: few, awake, and on few switches."""
        units = {host: u for host in self.hosts if (u := host.takes(gone)) is not None}
        if not self.totals:
            hosts = _on_few_switches(list(units), self.least_nodes)
            return hosts if self.is_enough(hosts, gone) else None
        for waking in (False, True):
            hosts, short = [], Counter(self.totals)
            for host in sorted(units, key=lambda h: (not h.required, -self.share(units[h]))):
                wanted = len(hosts) < self.least_nodes or +short
                if host.required or (wanted and (waking or not host.asleep)):
                    hosts.append(host)
                    short.subtract(units[host])
            if self.is_enough(hosts, gone):
                return hosts
        return None

    def needed(
        self, hosts: Sequence[Host], gone: Iterable[str], beside: Iterable[str] = ()
    ) -> list[str]:
        """Of jobs whose going makes these hosts enough, spare each in turn if it can be spared."""
        order, on = list(gone), defaultdict(list)
        left = {*order, *beside}
        for host in hosts:
            for job in host.jobs:
                on[job].append(host)
        units = {host: host.takes(left) or {} for host in hosts}
        spare = {name: sum(u[name] for u in units.values()) - n for name, n in self.totals.items()}
        for job in order:
            left.remove(job)
            after = {host: u for host in on[job] if (u := host.takes(left)) is not None}
            less = {name: sum(units[h][name] - after[h][name] for h in after) for name in spare}
            if len(after) < len(on[job]) or any(less[name] > spare[name] for name in spare):
                left.add(job)
            else:
                units |= after
                spare = {name: spare[name] - less[name] for name in spare}
        return [job for job in order if job in left]


@dataclass(frozen=True)
class Way:
    """One way to make room."""

    hosts: tuple[Host, ...]
    # Job to KILL or SAVE.
    victims: Mapping[str, str]
    loss: float
    # Of saving.
    seconds: int

    @classmethod
    def of(
        cls, hosts: Sequence[Host], victims: Mapping[str, str], costs: Mapping[str, Cost]
    ) -> "Way":
        saved = [costs[job] for job, action in victims.items() if action == SAVE]
        killed = [costs[job].kill for job, action in victims.items() if action != SAVE]
        loss = math.fsum([*killed, *(cost.save or 0 for cost in saved)])
        return cls(tuple(hosts), victims, loss, sum(cost.save_s for cost in saved))

    @property
    def switches(self) -> int:
        return len({host.switch for host in self.hosts})

    @property
    def ties(self) -> tuple[int, ...]:
        """What decides between ways that lose the same and take as long."""
        asleep = sum(host.asleep for host in self.hosts)
        return len(self.victims), asleep, self.switches, len(self.hosts)


@dataclass(frozen=True)
class Terms:
    """What a way is judged by: its loss, plus a price for each second until the job can start."""

    costs: Mapping[str, Cost]
    budget_s: int
    delay_price: float = 0
    # The job starts no sooner than this anyway.
    wait_s: int = 0

    def cost(self, loss: float, seconds: int) -> float:
        return loss + self.delay_price * max(seconds, self.wait_s)

    def rank(self, way: Way) -> tuple[float, ...]:
        return rounded(self.cost(way.loss, way.seconds)), way.seconds, *way.ties


@dataclass(frozen=True)
class Solved:
    best: Way | None
    # No way costs less.
    bound: float
    # The seconds and the loss of every way that was found.
    points: tuple[tuple[int, float], ...]


def rounded(cost: float) -> float:
    """Sums that differ only by their rounding are equal."""
    return float(f"{cost:.11g}")


def _on_few_switches(hosts: Sequence[Host], count: int) -> list[Host]:
    chosen = [host for host in hosts if host.required]
    for asleep in (False, True):
        groups = defaultdict(list)
        for host in hosts:
            if host.asleep == asleep and not host.required:
                groups[host.switch].append(host)
        begun = {host.switch for host in chosen}
        waiting = sorted(groups, key=lambda switch: (switch not in begun, -len(groups[switch])))
        for switch in waiting:
            chosen += groups[switch][: max(0, count - len(chosen))]
    return chosen
