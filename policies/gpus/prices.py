"""What a second of each kind's work costs in GPU time, if a mix of kinds is paired at its best.

These are the duals of the linear program over pairs (as in Gavel). Work that shares well with
anything is cheap, so a policy that maximises priced work saves it for the partners that need it.
The program is smoothed by an entropy term: exact duals jump with every job that leaves the queue.
"""

import numpy as np

from moorage.policies.gpus.pairs import Floats

# Pairs whose worth differs by less than this count as about equally good. It is near the error
# of a measurement.
_SMOOTHING = 0.02
_MOST_STEPS = 30
_LONGEST_STEP = 0.1
_CLOSE_ENOUGH = 1e-3
# Where two kinds only ever pair with each other, just the sum of their prices is determined.
_DAMPING = 1.02


def prices(speeds: Floats, work: Floats) -> Floats:
    """`speeds[a, b]` is of a beside b. Newton's method, until each kind's work gets done."""
    # Such a pair takes turns.
    losing = speeds + speeds.T < 1
    speeds = np.where(losing, 0.5, speeds)
    shares = work / work.sum()
    priced = np.full(len(work), 0.5)
    for _ in range(_MOST_STEPS):
        earned = priced[:, None] * speeds
        # How much of a's work is done beside b, if time goes to the pairs that earn the most.
        done = shares * speeds * np.exp((earned + earned.T - 1) / _SMOOTHING)
        total = done.sum(axis=1)
        slopes = done * speeds.T + np.diag(_DAMPING * (done * speeds).sum(axis=1))
        step = np.linalg.solve(slopes / total[:, None], -_SMOOTHING * np.log(total))
        longest = np.abs(step).max()
        priced += step * (_LONGEST_STEP / max(longest, _LONGEST_STEP))
        if longest < _CLOSE_ENOUGH:
            break
    return np.clip(priced, 0, 1, out=priced)
