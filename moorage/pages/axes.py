"""Where a chart's ticks go."""

import math


def ticks(most: float, gaps: int = 5) -> list[float]:
    """Round numbers from zero to past it."""
    most = most or 1
    decade = 10 ** math.floor(math.log10(most / gaps))
    step = next(decade * times for times in (1, 2, 5, 10, 20) if most / (decade * times) <= gaps)
    return [step * count for count in range(math.ceil(most / step) + 1)]


def log_ticks(least: float, most: float) -> list[float]:
    """Round numbers around both, which are above zero, for a logarithmic axis."""
    decades = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    times = (1, 2, 5) if most / least < 100 else (1, 3) if most / least < 10_000 else (1,)
    rounds = [each * 10.0**decade for decade in decades for each in times]
    first = max(each for each in rounds if each <= least)
    last = min(each for each in rounds if each >= most and each > first)
    return [each for each in rounds if first <= each <= last]
