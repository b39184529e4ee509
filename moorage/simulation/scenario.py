"""All that a replay assumes beyond the log. Each is an option of `moorage simulate`."""

from dataclasses import dataclass, field

from moorage.policies.pricing import SaveTerms
from moorage.simulation.costs import CheckpointCosts


@dataclass(frozen=True)
class Scenario:
    # None: as the log says, or the most that it shows in use.
    nodes: int | None = None
    # Filters that pick the urgent jobs from the log. With none, urgent jobs are generated.
    urgent: tuple[str, ...] = ()
    # None: the largest power of two within a quarter of the machine.
    urgent_nodes: int | None = None
    urgent_every_s: float = 86400
    urgent_run_s: float = 3600
    deadline_s: float = 900
    # What the daemon allows under Slurm's default KillWait and its own default launch_time.
    clearing_s: float = 48
    # Filters that pick the jobs that may be victims. With none, all that are not urgent may.
    victims: tuple[str, ...] = ()
    min_run_s: float = 0
    max_evictions: int | None = None
    requeue_last: bool = False
    # The share of jobs that can checkpoint, and how often those do so unasked.
    checkpointing: float = 1
    saves_every_s: float | None = None
    costs: CheckpointCosts = field(default_factory=CheckpointCosts)
    margin: float = SaveTerms().margin
    # Node-seconds of loss that are as bad as a second of delay.
    delay_price: float = 0
    seed: int = 0
