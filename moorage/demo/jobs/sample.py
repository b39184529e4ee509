"""Estimates pi by sampling. It keeps no checkpoints, so a kill sends it back to its start."""

import os
import random

from moorage.demo.jobs.steps import Steps

DRAWS = 5000


def main() -> None:
    steps = Steps()
    rng = random.Random(int(os.environ.get("SLURM_PROCID", "0")))
    inside = drawn = 0
    for step in steps.paced():
        inside += sum(rng.random() ** 2 + rng.random() ** 2 < 1 for _ in range(DRAWS))
        drawn += DRAWS
        steps.log_done(step)
    steps.log_result((4 * inside / drawn).hex())


if __name__ == "__main__":
    main()
