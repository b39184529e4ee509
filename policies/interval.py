"""How often to save when the user has not said."""

import math

# Until a save has been measured.
ASSUMED_BYTES_PER_S = 500e6
# A quicker save still costs the file server its metadata work.
_LEAST_COST_S = 0.05


def interval_s(cost_s: float, mtbf_s: float) -> float:
    """The work between saves that wastes least: Young's estimate, with Daly's higher terms."""
    cost_s = max(cost_s, _LEAST_COST_S)
    if cost_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = cost_s / (2 * mtbf_s)
    return math.sqrt(2 * cost_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_s
