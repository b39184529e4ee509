"""Steps as columns, a few thousand at a time."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from moorage.llm.record import Hold, Step
from moorage.llm.record.lines import LARGEST

Floats = NDArray[np.float64]
HOLDS: tuple[str, ...] = get_args(Hold)


class Steps(NamedTuple):
    """The fields of `Step`; `hold` is an index of HOLDS."""

    ended_s: Floats
    took_s: Floats
    prefill_tokens: Floats
    decode_tokens: Floats
    recomputed_tokens: Floats
    cached_tokens: Floats
    generated_tokens: Floats
    prefills: Floats
    decodes: Floats
    context_tokens: Floats
    running: Floats
    waiting: Floats
    blocks: Floats
    preemptions: Floats
    hold: Floats

    @property
    def tokens(self) -> Floats:
        return self.prefill_tokens + self.decode_tokens + self.recomputed_tokens

    def held(self, hold: str) -> NDArray[np.bool_]:
        is_held: NDArray[np.bool_] = self.hold == HOLDS.index(hold)
        return is_held


_NUMBERS = attrgetter(*Steps._fields[:-1])
_CODES = {hold: code for code, hold in enumerate(HOLDS)}


def columns(steps: Sequence[Step]) -> Steps:
    """Less the steps whose numbers no server could have written."""
    rows = [(*_NUMBERS(step), _CODES[step.hold]) for step in steps]
    try:
        table = np.array(rows, float)
    except OverflowError:
        table = np.array([row for row in rows if max(map(abs, row)) < LARGEST], float)
    table = table.reshape(-1, len(Steps._fields))
    kept = Steps(*table[((table >= 0) & (table < LARGEST)).all(axis=1)].T.copy())
    # Whoever is preempted waits for the cache, and whoever waits has some reason.
    kept.hold[kept.held("") & (kept.waiting > 0)] = _CODES["other"]
    kept.hold[kept.preemptions > 0] = _CODES["cache"]
    return kept
