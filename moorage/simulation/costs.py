"""What a checkpoint is assumed to cost. Job logs do not say."""

from dataclasses import dataclass

import numpy as np

from moorage.simulation.trace import Floats, Ints


@dataclass(frozen=True)
class CheckpointCosts:
    """The defaults are Theta's memory and about its file system."""

    node_memory_gb: float = 192
    # Each job's checkpoint is a share of its nodes' memory, drawn evenly from this range.
    least_share: float = 0.4
    most_share: float = 0.9
    node_gb_per_s: float = 2
    total_gb_per_s: float = 250

    def size_gb(self, sizes: Ints, seed: int, per_node: float = 1) -> Floats:
        shares = np.random.default_rng([seed, 1]).uniform(
            self.least_share, self.most_share, len(sizes)
        )
        return shares * self.node_memory_gb * (sizes / per_node)

    def write_s(self, sizes: Ints, seed: int, per_node: float = 1) -> Floats:
        """For each job, in whole seconds, with the file system to itself. A read takes as long."""
        rates = np.minimum(sizes / per_node * self.node_gb_per_s, self.total_gb_per_s)
        seconds: Floats = np.maximum(1, np.ceil(self.size_gb(sizes, seed, per_node) / rates))
        return seconds
