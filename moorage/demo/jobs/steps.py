"""What the demo's programs share: their arguments, their pace, and a log line for every step."""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path

from moorage.demo.jobs.place import place_of

_LOOK_S = 0.05


class Steps:
    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("log", type=Path, help="the file to append to")
        parser.add_argument("--steps", type=int, required=True)
        parser.add_argument("--save-every", type=int, default=0, help="steps between checkpoints")
        parser.add_argument("--step-s", type=float, default=0, help="how long a step is to last")
        parser.add_argument("--gate", type=Path, help="do no step before this file exists")
        self._given = parser.parse_args()
        # Of the tasks of an srun, the first speaks for all.
        self._speaks = os.environ.get("SLURM_PROCID", "0") == "0"
        with self._given.log.with_suffix(".places").open("a") as places:
            places.write(place_of("self") + "\n")

    def paced(self, first: int = 0) -> Iterator[int]:
        """The steps from `first` on. Waiting stands in for the size of a real problem."""
        self._write("ready")
        # Programs take unequal times to load, and both runs must start from the same line.
        while self._given.gate and not self._given.gate.exists():
            time.sleep(_LOOK_S)
        self._write(f"begin {first}")
        due = time.monotonic()
        for step in range(first, self._given.steps):
            due += self._given.step_s
            time.sleep(max(0, due - time.monotonic()))
            yield step

    def is_save_due(self, done: int) -> bool:
        """By steps and not by seconds, so that both runs have the very same checkpoints."""
        return bool(self._given.save_every) and done % self._given.save_every == 0

    def log_done(self, step: int) -> None:
        self._write(f"step {step}")

    def log_result(self, result: str) -> None:
        self._write(f"result {result}")

    def _write(self, text: str) -> None:
        # Not through stdout: lines that srun is still forwarding are lost in a kill.
        if self._speaks:
            with self._given.log.open("a") as log:
                log.write(f"{time.time():.6f} {text}\n")
