"""How much of a write goes to untouched pages, while another thread touches the rest.

After Maurya and others, who start a checkpoint cache without preparing it first.
"""

from typing import NamedTuple


class Costs(NamedTuple):
    """Seconds a byte."""

    touched: float
    untouched: float
    touching: float


class Supply(NamedTuple):
    """The touched pages that are free now, and when the toucher adds its next `step_bytes`."""

    ready_bytes: int
    next_in_s: float
    step_bytes: int


def untouched_bytes(size_bytes: int, supply: Supply, costs: Costs) -> int:
    """The part to write first, into untouched pages, so that the whole write ends soonest.

    The rest goes into touched pages, and may have to wait for them.
    """
    ready = min(size_bytes, supply.ready_bytes)
    saving = costs.untouched - costs.touched
    if ready == size_bytes or saving <= 0:
        return size_bytes - ready
    best_s, best = size_bytes * costs.untouched - ready * saving, ready
    lands_s = supply.next_in_s
    for before in range(ready, size_bytes, supply.step_bytes):
        # The more of this step is used, the less is written untouched, and the longer the tail.
        busy_s = size_bytes * costs.untouched - before * saving
        after_first_s = supply.next_in_s + (before - ready) * costs.touched
        starts_s = max(lands_s, after_first_s)
        used = min(supply.step_bytes, size_bytes - before, (busy_s - starts_s) / costs.untouched)
        if used <= 0:
            break
        if (ends_s := max(busy_s - used * saving, starts_s + used * costs.touched)) < best_s:
            best_s, best = ends_s, before + int(used)
        lands_s += supply.step_bytes * costs.touching
    return size_bytes - best
