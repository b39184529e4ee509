"""Every replay that one command asks for: each scenario under each policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from moorage.simulation import story, workload
from moorage.simulation.figures import Figures, measure
from moorage.simulation.ranks import Ranks
from moorage.simulation.replay import replay
from moorage.simulation.rivals import MOORAGE, POLICIES, SLURM, SLURM_CKPT
from moorage.simulation.scenario import Scenario
from moorage.simulation.story import Story
from moorage.simulation.trace import Trace

_CURVE_DEADLINES_S = (60, 300, 900, 1800, 3600)

_Task = tuple[Scenario, str]


@dataclass(frozen=True)
class Run:
    """One scenario, with its machine and its urgent jobs' size filled in."""

    scenario: Scenario
    # Jobs of the log that are larger than the machine.
    left_out: int
    figures: Mapping[str, Figures]

    def saved(self, policy: str, against: str = SLURM) -> float | None:
        """The share of another policy's lost work that this one avoids."""
        if not {policy, against} <= self.figures.keys() or not POLICIES[policy].choose:
            return None
        theirs = self.figures[against].lost_node_hours
        return 1 - self.figures[policy].lost_node_hours / theirs if theirs else None


@dataclass(frozen=True)
class Study:
    runs: Sequence[Run]
    # For a report, and of the first scenario: figures by policy and deadline, and one hand-over.
    curves: Mapping[str, Mapping[float, Figures]]
    story: Story | None


def conduct(
    trace: Trace,
    scenarios: Sequence[Scenario],
    policies: Sequence[str],
    for_report: bool,
    ranks: Ranks,
    progress: Callable[[float], None],
) -> Study:
    @lru_cache(maxsize=1)
    def built(scenario: Scenario) -> workload.Workload:
        return workload.build(trace, scenario)

    def resolve(scenario: Scenario) -> tuple[Scenario, int]:
        jobs = built(scenario)
        urgent = None if scenario.urgent else workload.urgent_nodes(scenario, jobs.nodes)
        return replace(scenario, nodes=jobs.nodes, urgent_nodes=urgent), jobs.left_out

    def work(task: _Task, tell: Callable[[float], None]) -> tuple[Figures, Story | None]:
        scenario, policy = task
        jobs, told = built(scenario), for_report and task == (scenarios[0], MOORAGE)
        history = replay(jobs, scenario, POLICIES[policy], beside_slurm=told, progress=tell)
        typical = story.typical(trace, jobs, history.handovers) if told else None
        return measure(jobs, scenario, history), typical

    # A scenario that cannot be is refused before any other has taken minutes.
    resolved = ranks.from_first(lambda: [resolve(scenario) for scenario in scenarios])
    first = scenarios[0]
    deadlines_s = sorted(
        {first.deadline_s, *(s for s in _CURVE_DEADLINES_S if s > first.clearing_s)}
    )
    along = {deadline_s: replace(first, deadline_s=deadline_s) for deadline_s in deadlines_s}
    curved = [policy for policy in (SLURM_CKPT, MOORAGE) if for_report and policy in policies]
    tasks = [(scenario, policy) for scenario in scenarios for policy in policies]
    tasks += [(scenario, policy) for scenario in along.values() for policy in curved]
    results = ranks.map(work, list(dict.fromkeys(tasks)), progress)
    return Study(
        runs=[
            Run(shown, left_out, {policy: results[scenario, policy][0] for policy in policies})
            for scenario, (shown, left_out) in zip(scenarios, resolved, strict=True)
        ],
        curves={
            policy: {at_s: results[scenario, policy][0] for at_s, scenario in along.items()}
            for policy in curved
        },
        story=results[first, MOORAGE][1] if MOORAGE in policies else None,
    )
