"""What a short run pays for its one save, into a pool that nothing has warmed.

Beside it are the two fixed ways: touch every slot that the save needs and then copy, or touch none
and write through the descriptor. All three run in turns, with the job's own flusher.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from unittest import mock

import numpy as np

import moorage
from moorage.checkpoint.capture import slots
from moorage.checkpoint.capture.toucher import Toucher

STATE_BYTES = 256 << 20
ARRAYS = 64
ROUNDS = 11
# The run's own work, which is not counted. The flusher starts meanwhile.
WORK_S = 0.25


class TouchFirst(Toucher):
    def slots_to_skip(self, wanted: int, touched: int) -> int:
        self._changed.wait_for(lambda: self.due.keys().isdisjoint(self._focus or self.due))
        return 0


class NeverTouch(Toucher):
    def add(self, offsets: list[int]) -> None:
        pass


WAYS = {"first_save": Toucher, "first_save_touch_first": TouchFirst, "first_save_never": NeverTouch}


def short_run(state: dict[str, np.ndarray], home: str | None) -> float:
    """The seconds of set-up, and those for which `save` blocks."""
    with tempfile.TemporaryDirectory(prefix="moorage-", dir=home) as folder:
        began = time.perf_counter()
        with moorage.Checkpointer(folder, pool=2 * STATE_BYTES) as ckpt:
            ckpt.restore(state)
            set_up_s = time.perf_counter() - began
            time.sleep(WORK_S)
            began = time.perf_counter()
            ckpt.save(1, state).wait("captured")
            return set_up_s + time.perf_counter() - began


def figures(rounds: int = ROUNDS, home: str | None = None) -> dict[str, float]:
    """Times are medians. The speed-up is the median of each round's, against the better way."""
    random = np.random.default_rng(0)
    state = {str(index): random.random(STATE_BYTES // ARRAYS // 8) for index in range(ARRAYS)}
    seen: dict[str, list[float]] = {name: [] for name in WAYS}
    with mock.patch.dict(os.environ):
        os.environ.pop("MOORAGE_SOCKET", None)
        short_run(state, home)
        for turn in range(rounds):
            for name in np.roll(list(WAYS), turn):
                with mock.patch.object(slots, "Toucher", WAYS[name]):
                    seen[name].append(short_run(state, home))
    ours, *fixed = seen.values()
    better = min(fixed, key=statistics.median)
    speedup = statistics.median(theirs / our for theirs, our in zip(better, ours, strict=True))
    medians = {f"{name}_s": statistics.median(times) for name, times in seen.items()}
    return {"first_save_speedup": speedup} | medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--dir", help="on the disk to save to")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    found = {name: round(value, 4) for name, value in figures(options.rounds, options.dir).items()}
    print(json.dumps(found) if options.json else "\n".join(f"{k:32}{v}" for k, v in found.items()))


if __name__ == "__main__":
    main()
