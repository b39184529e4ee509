"""When a job that is over its limit is warned and ended, and what it should ask for next time."""

import math
from dataclasses import dataclass

# Time over the limit is forgiven this much more slowly, so that dipping under it is no escape.
_FORGIVENESS = 10
# Time counts this many times while the excess comes out of a neighbour's share.
_ENCROACHING = 5
# Room for what sampling missed, and for a run that differs a little.
_MARGIN = 1.1


@dataclass(frozen=True)
class Offence:
    # Since it was warned.
    over_s: float = 0

    def ends(self, grace_s: float) -> bool:
        return self.over_s > grace_s


def judge(
    offence: Offence | None, is_over: bool, encroaches: bool, elapsed_s: float
) -> Offence | None:
    """None while the job is in good standing. The first offence is the moment to warn it."""
    if offence is None:
        return Offence() if is_over else None
    if is_over:
        return Offence(offence.over_s + elapsed_s * (_ENCROACHING if encroaches else 1))
    left_s = offence.over_s - elapsed_s / _FORGIVENESS
    return Offence(left_s) if left_s > 0 else None


def advice_mib(used_bytes: int, least_room_bytes: int = 0) -> int:
    """A round size with some room."""
    mib = max(used_bytes * _MARGIN, used_bytes + least_room_bytes) / (1 << 20)
    step = 1024 if mib > 4096 else 512 if mib > 1024 else 64
    return max(1, math.ceil(mib / step)) * step
