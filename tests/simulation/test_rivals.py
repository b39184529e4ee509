"""The replay counts nodes where the daemon names them. These hold the two to the same plans."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies.clearing import clear, loss_of
from moorage.policies.cluster import Demand, Job, Machine, Node, Partition, Resources
from moorage.policies.pricing import SaveTerms, Standing, price
from moorage.simulation import workload
from moorage.simulation.replay import replay
from moorage.simulation.rivals import AWAIT, POLICIES, Policy
from moorage.simulation.scenario import Scenario
from tests.simulation.logs import COSTS, Row, trace_of

NOW = 2000
# Start, nodes, and the time from now to its limit.
RUNNING = st.tuples(st.integers(1, NOW - 1), st.integers(1, 6), st.sampled_from([1, 9, 40, 9000]))


@settings(max_examples=300)
@given(
    running=st.lists(RUNNING, min_size=1, max_size=7).map(sorted),
    idle=st.integers(0, 2),
    share=st.floats(0.01, 1),
    budget_s=st.sampled_from([0, 20, 45, 100]),
    delay_price=st.sampled_from([0, 3, 100]),
)
def test_replay_plans_as_cheaply_as_the_daemon_and_no_more_so(
    running, idle, share, budget_s, delay_price
):
    held = sum(nodes for _, nodes, _ in running)
    need = idle + math.ceil(share * held)
    rows = [Row(at, nodes, NOW + left_s - at, NOW + left_s - at) for at, nodes, left_s in running]
    scenario = Scenario(
        urgent=("qos=urgent",),
        deadline_s=budget_s + Scenario.clearing_s,
        checkpointing=0.7,
        costs=COSTS,
        delay_price=delay_price,
    )
    load = workload.build(trace_of([*rows, Row(NOW, need, 1, qos="urgent")], held + idle), scenario)
    plans = []

    def choose(situation):
        plans.append(POLICIES["moorage"].choose(situation))
        return plans[-1]

    replay(load, scenario, Policy("watched", choose, checkpoints=True))

    names = [f"n{number}" for number in range(held + idle)]
    partition = Partition("p", tuple(Node(name, total=Resources(1)) for name in names))
    jobs, prices = [], {}
    for row, at in zip(rows, load.row.argsort(), strict=False):
        parts = {at: tuple(names.pop() for _ in range(row.size))}
        times = {"started_at": row.submit, "ends_at": row.submit + row.limit_s}
        jobs.append(Job(str(at), parts=parts, time_limit_s=row.limit_s, **times))
        standing = Standing(askable=load.write_s[at] > 0, save_s=load.write_s[at])
        prices[str(at)] = price(jobs[-1], standing, SaveTerms(), NOW)
    machine = Machine({"p": partition})
    real = clear(
        Demand(need, ("p",)), machine, jobs, prices, budget_s, NOW, delay_price=delay_price
    )

    (plan,) = plans
    loss = sum(loss_of(prices[v.id], v.action) for v in plan.victims if v.action != AWAIT)
    assert loss + delay_price * plan.seconds == pytest.approx(
        real.loss + delay_price * real.seconds
    )
