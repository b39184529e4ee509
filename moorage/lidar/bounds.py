"""Shares the user's error bound between the codec and the rounding of the file that is written.

Moving every point by at most d changes either measure by at most d, so the two shares add.
"""

from moorage.errors import BadInputError
from moorage.lidar.codec import Tolerance

FLAGS = {"max": "--max-error", "rmse": "--rmse"}
_LEAST_M, _MOST_M = 0.001, 10.0
_SLACK_SHARE = 0.001
# float32 moves a point within 256 m of the origin by less than this.
_LEAST_SLACK_M = 2e-5


def tolerance_of(max_error_m: float | None, rmse_m: float | None) -> Tolerance:
    if max_error_m is not None and rmse_m is None:
        return Tolerance("max", _checked("--max-error", max_error_m))
    if rmse_m is not None and max_error_m is None:
        return Tolerance("rmse", _checked("--rmse", rmse_m))
    raise BadInputError("give one of --max-error and --rmse, in metres, as in --max-error=0.15")


def _checked(flag: str, metres: float) -> float:
    if not _LEAST_M <= metres <= _MOST_M:
        raise BadInputError(f"{flag}={metres:g}: give metres, from {_LEAST_M:g} to {_MOST_M:g}")
    return metres


def for_codec(asked: Tolerance) -> Tolerance:
    metres = min(asked.metres / (1 + _SLACK_SHARE), asked.metres - _LEAST_SLACK_M)
    return Tolerance(asked.kind, metres)


def slack_m(coded: Tolerance) -> float:
    """What `for_codec` has left, less a little, since the bytes may hold a rounded tolerance."""
    return 0.98 * max(coded.metres * _SLACK_SHARE, _LEAST_SLACK_M)
