"""What a second of each kind's work costs in GPU time, if a mix of kinds is paired at its best.

These are the duals of the linear program over pairs (as in Gavel). Work that shares well with
anything is cheap, so a policy that maximises priced work saves it for the partners that need it.
"""

import numpy as np

from moorage.policies.gpus.pairs import Floats


def prices(speeds: Floats, work: Floats) -> Floats:
    """`speeds[a, b]` is of a beside b, and 0 where the two cannot share a GPU."""
    if len(work) < 2:
        return np.ones(len(work))
    # Loading scipy takes half a second, and a queue of one kind does without it.
    from scipy.optimize import Bounds, LinearConstraint, milp

    first, second = np.triu_indices(len(work))
    rows = np.zeros((len(first), len(work)))
    rows[range(len(first)), first] += speeds[first, second]
    rows[range(len(first)), second] += speeds[second, first]
    best = milp(-work / work.sum(), constraints=LinearConstraint(rows, ub=1), bounds=Bounds(0, 1))
    return np.ones(len(work)) if best.x is None else np.asarray(best.x)
