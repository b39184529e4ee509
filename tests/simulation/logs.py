"""Small logs, written by hand or by Hypothesis, and their replay."""

import math
from typing import NamedTuple

from hypothesis import strategies as st

from moorage.simulation import workload
from moorage.simulation.costs import CheckpointCosts
from moorage.simulation.figures import measure
from moorage.simulation.replay import replay
from moorage.simulation.rivals import POLICIES
from moorage.simulation.scenario import Scenario
from moorage.simulation.trace import Collector

# A checkpoint takes 10 s, for up to four nodes at once.
COSTS = CheckpointCosts(10, 1, 1, node_gb_per_s=1, total_gb_per_s=4)


class Row(NamedTuple):
    submit: float
    size: int
    run_s: float
    limit_s: float = math.nan
    qos: str = "batch"


def trace_of(rows, nodes):
    """Rows that are in order of submission keep their places."""
    jobs = Collector(["qos"])
    for at, row in enumerate(rows):
        # A trace puts jobs of one moment in order of their waits.
        jobs.add(at, str(at), row.submit, at, row.run_s, row.limit_s, row.size, (row.qos,))
    return jobs.trace("test", capacity=nodes)


def replayed(rows, nodes, policy, **assumed):
    defaults = {"urgent": ("qos=urgent",), "costs": COSTS, "clearing_s": 2, "margin": 1}
    scenario = Scenario(**defaults | assumed)
    jobs = workload.build(trace_of(rows, nodes), scenario)
    history = replay(jobs, scenario, POLICIES[policy], beside_slurm=True)
    return jobs, history, measure(jobs, scenario, history)


@st.composite
def busy_logs(draw, nodes=8):
    """The last job is urgent, and others may be."""
    rows = st.builds(
        Row,
        submit=st.integers(0, 300),
        size=st.integers(1, nodes),
        run_s=st.integers(1, 400),
        limit_s=st.sampled_from([math.nan, 100, 400]),
        qos=st.sampled_from(["batch", "batch", "batch", "urgent"]),
    )
    *others, last = sorted(draw(st.lists(rows, min_size=4, max_size=25)), key=lambda r: r.submit)
    return [*others, last._replace(qos="urgent")]
