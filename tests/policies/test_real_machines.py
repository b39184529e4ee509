"""Plans for mixed and shared nodes, against trying everything."""

import itertools
import math
import random
from dataclasses import dataclass, replace
from unittest import mock

import pytest

from moorage.policies import ways
from moorage.policies.clearing import SAVE, Clearing, clear, loss_of
from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Reservation, Resources
from moorage.policies.preemption import KILL
from moorage.policies.pricing import Price

NOW = 1_000_000
# From the end of a job's time limit until Slurm has stopped it.
LAG_S = 32
LIMIT_S = 600
WAIT = "wait"


def priced(kill_loss, save_s=None, save_loss=None):
    """A save of over 10 s, and measured, is never asked for unless the plan counts on it."""
    return Price(1, 0, False, kill_loss, save_s, save_loss, True, 1, True)


@dataclass
class Case:
    demand: Demand
    machine: Machine
    jobs: list
    prices: dict
    budget_s: int
    delay_price: float = 0

    def plan(self, **options):
        return clear(
            *(self.demand, self.machine, self.jobs, self.prices, self.budget_s, NOW),
            **{"delay_price": self.delay_price, **options},
        )

    def actions(self, job):
        price = self.prices.get(job.id)
        return [
            None,
            *[KILL] * bool(price),
            *[SAVE] * bool(price and price.save_s and price.save_loss < price.kill_loss),
            *[WAIT] * bool(job.ends_at),
        ]

    def room_on(self, node, gone):
        """The most tasks and GPUs that the job can have there; None if it cannot be there."""
        demand = self.demand
        held = [
            self.machine.holdings[job.id][node.name]
            for job in self.jobs
            if node.name in job.nodes and job.id not in gone
        ]
        cpus = node.total.cpus - sum(each.cpus for each in held)
        memory_mb = node.total.memory_mb - sum(each.memory_mb for each in held)
        gpus = node.total.gres["gpu"] - sum(each.gres["gpu"] for each in held)
        threads = node.total.layout[2]
        core_mb = threads * demand.memory_per_cpu_mb
        fitting = [
            tasks
            for tasks in range(1, cpus // demand.cpus_per_task + 1)
            if math.ceil(tasks * demand.cpus_per_task / threads) * core_mb <= memory_mb
            if tasks * demand.gres_per_task.get("gpu", 0) <= gpus
        ]
        least_gpus = max(demand.per_node.gres.get("gpu", 0), bool(demand.gres_in_all))
        fits = fitting and demand.per_node.memory_mb <= memory_mb and least_gpus <= gpus
        return (max(fitting), gpus) if fits and not (held and demand.exclusive) else None

    def judge(self, chosen, names=None):
        """For each set of nodes on which these actions would start the job, the plan's rank."""
        demand = self.demand
        saving_s = sum(self.prices[j].save_s for j, action in chosen.items() if action == SAVE)
        waits_s = [j.ends_at + LAG_S - NOW for j in self.jobs if chosen.get(j.id) == WAIT]
        seconds = max([saving_s, *waits_s])
        losses = [loss_of(self.prices[j], action) for j, action in chosen.items() if action != WAIT]
        late = [r.nodes for r in self.machine.reservations if r.starts_at < NOW + seconds + LIMIT_S]
        for name in demand.partitions if seconds <= self.budget_s else ():
            rooms = [
                (node, room)
                for node in self.machine.partitions[name].nodes
                if node.name not in demand.excluded.union(*late)
                if not demand.constraint or demand.constraint in node.features
                if (room := self.room_on(node, chosen))
            ]
            for count in range(demand.nodes, (demand.max_nodes or len(rooms)) + 1):
                for some in itertools.combinations(rooms, count):
                    used = {node.name for node, _ in some}
                    if (
                        demand.required <= used
                        and names in (None, used)
                        and sum(room[0] for _, room in some) >= demand.tasks
                        and sum(room[1] for _, room in some) >= demand.gres_in_all.get("gpu", 0)
                    ):
                        cost = sum(losses) + self.delay_price * seconds
                        switches = len({node.switch for node, _ in some})
                        yield cost, seconds, len(losses), switches, count

    def ranks(self):
        for actions in itertools.product(*map(self.actions, self.jobs)):
            yield from self.judge({j.id: a for j, a in zip(self.jobs, actions, strict=True) if a})

    def rank_of(self, clearing):
        """Fails unless the plan would start the job, and at the cost that it says."""
        chosen = {**clearing.victims, **dict.fromkeys(clearing.awaited, WAIT)}
        rank = min(self.judge(chosen, set(clearing.nodes)))
        assert rank[:2] == (clearing.loss + self.delay_price * clearing.seconds, clearing.seconds)
        return rank


def random_case(seed, whole, waits):
    rng = random.Random(seed)
    nodes, threads = [], rng.choice([1, 1, 2])
    for number in range(rng.randint(2, 5)):
        total = Resources(
            rng.choice([4, 4, 8]), rng.choice([8, 12]), gres={"gpu": rng.choice([0, 2, 4])}
        )
        total = replace(total, layout=(1, total.cpus // threads, threads))
        features = frozenset(rng.choice(["a", "a", "b"]))
        nodes.append(Node(f"n{number}", total=total, features=features, switch=rng.choice("xy")))
    free = {n.name: [n.total.cpus, n.total.memory_mb, n.total.gres["gpu"]] for n in nodes}
    jobs, holdings, prices = [], {}, {}
    for name in map(str, range(6)):
        if not (open_nodes := [node for node, left in free.items() if left[0] and left[1]]):
            break
        holdings[name] = {}
        for node in rng.sample(open_nodes, min(len(open_nodes), rng.choice([1, 1, 2, 3]))):
            left = free[node]
            took = (
                left
                if whole
                else [
                    threads * rng.randint(1, left[0] // threads),
                    rng.randint(1, left[1]),
                    rng.randint(0, left[2]),
                ]
            )
            holdings[name][node] = Resources(*took[:2], gres={"gpu": took[2]})
            free[node] = [have - gone for have, gone in zip(left, took, strict=True)]
        job = Job(name, parts={0: tuple(holdings[name])})
        if waits and rng.random() < 0.4:
            job = replace(job, ends_at=NOW - LAG_S + rng.randint(1, 70), time_limit_s=60)
        jobs.append(job)
        if rng.random() < 0.9:
            # Few different losses, so that ties are common.
            save = (rng.choice([11, 20, 30]), rng.choice([0, 100])) if rng.random() < 0.5 else ()
            prices[name] = priced(100 * rng.randint(1, 3), *save)

    least = rng.choice([1, 1, 2, 2, 3])
    per_cpu_mb = rng.choice([0, 0, 1, 2])
    gpus = rng.choice(
        [{}, {}, {}, {"gres_per_task": {"gpu": 1}}, {"gres_in_all": {"gpu": rng.randint(1, 5)}}]
    )
    on_each = {"gpu": 1} if rng.random() < 0.2 else {}
    demand = Demand(
        nodes=least,
        partitions=rng.choice([("p",), ("p",), ("p", "q"), ("q", "r")]),
        per_node=Resources(1, 0 if per_cpu_mb else rng.randint(1, 6), gres=on_each),
        max_nodes=rng.choice([None, least, least + 1]),
        tasks=least + rng.choice([0, 0, 1, 3, 6]),
        cpus_per_task=rng.choice([1, 1, 2]),
        memory_per_cpu_mb=per_cpu_mb,
        exclusive=rng.random() < (0.8 if whole else 0.2),
        constraint=rng.choice(["", "", "", "a"]),
        required=frozenset(["n0"] * (rng.random() < 0.15)),
        excluded=frozenset(["n1"] * (rng.random() < 0.1)),
        time_limit_s=LIMIT_S,
        **gpus,
    )
    members = {"p": nodes, "q": nodes[:3], "r": nodes[1:]}
    later = Reservation("r", frozenset(["n0"]), NOW + LIMIT_S + rng.randint(-5, 50), math.inf)
    machine = Machine(
        {name: Partition(name, tuple(each)) for name, each in members.items()},
        (later,) * (rng.random() < 0.3),
        holdings,
    )
    return Case(demand, machine, jobs, prices, rng.choice([0, 25, 60]), rng.choice([0, 0, 2, 8]))


@pytest.mark.parametrize("whole", [False, True], ids=["shared", "whole"])
@pytest.mark.parametrize("waits", [False, True], ids=["no-waits", "waits"])
def test_plan_is_the_best_of_all_and_breaks_ties_by_victims_switches_and_nodes(whole, waits):
    planned = 0
    for seed in range(200):
        case = random_case(seed, whole, waits)
        clearing, best = case.plan(), min(case.ranks(), default=None)
        assert isinstance(clearing, Clearing) == bool(best), seed
        if best:
            # Beside a wait, less time for saving comes before fewer victims.
            compared = 2 if clearing.awaited else 5
            assert (case.rank_of(clearing)[:compared], clearing.gap) == (best[:compared], 0), seed
            planned += bool(clearing.victims)
    assert planned > 40


@pytest.mark.parametrize("short_of", ["time", "size"])
def test_plan_that_is_cut_short_still_works_and_its_gap_is_true(short_of):
    gaps = 0
    for seed in range(200):
        case = random_case(seed, whole=False, waits=seed % 2)
        with mock.patch.multiple(ways, _FIRST_SIZE=1, _LARGEST_SIZE=3):
            clearing = case.plan(left_s=lambda: 0 if short_of == "time" else 60)
        best = min(case.ranks(), default=None)
        assert isinstance(clearing, Clearing) == bool(best), seed
        if best:
            assert case.rank_of(clearing)[0] * (1 - clearing.gap) <= best[0] + 1e-6, seed
            gaps += clearing.gap > 0
    assert gaps > 3


@pytest.mark.parametrize("whole", [False, True], ids=["shared", "whole"])
def test_curve_has_the_least_loss_for_every_time(whole):
    for seed in range(80):
        case = replace(random_case(seed, whole, waits=True), delay_price=0, budget_s=60)
        points = []
        for seconds, loss in sorted((rank[1], rank[0]) for rank in case.ranks()):
            if not points or loss < points[-1][1]:
                points.append((seconds, loss))
        with mock.patch.object(ways, "_CURVE_POINTS", 1000):
            assert list(getattr(case.plan(whole_curve=True), "curve", ())) == points, seed


def one_node(total, held, **asked):
    """The jobs are named 0, 1 and so on, and each is dearer than the last."""
    jobs = [Job(str(n), parts={0: ("n",)}) for n in range(len(held))]
    holdings = {job.id: {"n": each} for job, each in zip(jobs, held, strict=True)}
    machine = Machine({"p": Partition("p", (Node("n", total=total),))}, (), holdings)
    demand = Demand(1, ("p",), **{"per_node": Resources(1, 1), "exclusive": False, **asked})
    return Case(demand, machine, jobs, {job.id: priced(10 + int(job.id)) for job in jobs}, 0)


def test_planning_that_has_overrun_stops_at_the_first_plan_and_claims_no_bound():
    nodes = {name: Node(name, total=Resources(1, 1)) for name in "pq"}
    machine = Machine({name: Partition(name, (node,)) for name, node in nodes.items()})
    jobs = [Job(name, parts={0: (name,)}) for name in nodes]
    case = Case(Demand(1, ("p", "q")), machine, jobs, {"p": priced(20), "q": priced(10)}, 0)

    plans = [case.plan(left_s=lambda s=left_s: s) for left_s in (0, -5)]
    assert [(plan.loss, plan.gap) for plan in plans] == [(10, 0), (20, 1)]


def test_job_that_keeps_a_node_to_its_user_is_in_the_way_of_other_users_only():
    case = one_node(Resources(4, 9), [Resources(1, 1), Resources(1, 1)])
    case.jobs[1] = replace(case.jobs[1], shares_with="user", uid=7)

    assert case.plan().victims == {"1": KILL}
    assert replace(case, demand=replace(case.demand, uid=7)).plan().victims == {}
    apart = replace(case.demand, uid=7, shares_with="user")
    assert replace(case, demand=apart).plan().victims == {"0": KILL}


def test_gpu_that_is_held_in_shards_is_not_free_nor_are_a_held_gpus_shards():
    total = Resources(8, 9, gres={"gpu": 2, "shard": 8})
    held = [Resources(1, 1, gres={"shard": 1}), Resources(1, 1, gres={"gpu": 1})]

    assert one_node(total, held, per_node=Resources(1, 1, gres={"gpu": 1})).plan().victims == {
        "0": KILL
    }
    assert one_node(total, held, per_node=Resources(1, 1, gres={"shard": 3})).plan().victims == {}
    assert one_node(total, held, per_node=Resources(1, 1, gres={"shard": 4})).plan().victims == {
        "0": KILL
    }


def test_job_whose_holding_is_unknown_is_taken_to_be_in_the_way():
    case = one_node(Resources(4, 9), [Resources(1, 1), Resources(1, 1)])
    del case.machine.holdings["1"]

    assert case.plan().victims == {"1": KILL}


def test_job_bound_to_its_gpus_cores_gets_an_empty_node():
    assert len(one_node(Resources(4, 9), [Resources(1, 1)], bound_to_gres=True).plan().victims) == 1


@pytest.mark.parametrize(
    ("state", "ends_in_s", "over_time_s", "awaited"),
    [
        ("RUNNING", 60, 0, True),
        ("RUNNING", 60, 60, False),
        ("RUNNING", 60, math.inf, False),
        ("RUNNING", -LAG_S - 1, 0, False),
        ("SUSPENDED", 60, 0, False),
    ],
)
def test_only_a_job_that_slurm_will_stop_in_time_is_awaited(state, ends_in_s, over_time_s, awaited):
    case = replace(one_node(Resources(1, 9), [Resources(1, 1)]), budget_s=100)
    timed = {"ends_at": NOW + ends_in_s, "time_limit_s": 600}
    case.jobs[0] = replace(case.jobs[0], state=state, partitions=("p",), **timed)
    case.machine.partitions["p"] = replace(case.machine.partitions["p"], over_time_s=over_time_s)

    clearing = case.plan()
    assert (bool(clearing.awaited), bool(clearing.victims)) == (awaited, not awaited)
