"""How many subgroups the device updates, after Deep Optimizer States.

That model balances k subgroups on the CPU against one on the device:
k (1/Uc + 1/Dc) = 3/B + k/(2B) + 1/Ug. The two sides are the first two terms of `step_s`. It has the
device's update wait for the link, which is so only where the device has room for one subgroup.
"""

from typing import NamedTuple


class Costs(NamedTuple):
    """Seconds for one subgroup."""

    # Its update on the CPU, with the widening and the narrowing: 1/Uc + 1/Dc.
    host_s: float
    # Its update on the device: 1/Ug.
    device_s: float
    # Its state, over the link one way: 3/B.
    state_s: float
    # Its gradients one way, or its weights the other, for an update on the CPU: 1/(2B).
    weights_s: float
    # What its state also waits each way, for those and between its pages.
    delay_s: float = 0


def step_s(costs: Costs, subgroups: int, on_device: int, buffers: int) -> float:
    """`buffers` is how many subgroups the device has room for."""
    on_host = subgroups - on_device
    one_way_s = costs.state_s + (costs.delay_s if on_host else 0)
    journey_s = 2 * one_way_s + costs.device_s
    busiest = [
        on_host * costs.host_s + 2 * costs.weights_s if on_host else 0,
        on_device * costs.state_s + on_host * costs.weights_s,
    ]
    if on_device:
        # The first subgroup must go up before any work, and the last come down after all.
        pace_s = max(one_way_s, costs.device_s, journey_s / buffers)
        busiest.append(journey_s + (on_device - 1) * pace_s)
    return max(busiest)


def best_count(costs: Costs, subgroups: int, buffers: int) -> int:
    counts = range(subgroups + 1 if buffers else 1)
    return min(counts, key=lambda count: step_s(costs, subgroups, count, buffers))


def interleave(subgroups: int, on_device: int) -> list[bool]:
    """Evenly, and with the device's early, since their way is the longer."""
    return [at * on_device % subgroups < on_device for at in range(subgroups)]
