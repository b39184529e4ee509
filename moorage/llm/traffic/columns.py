"""What the names of a trace's columns, or of its JSON keys, mean."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

# For each role its names without case or punctuation, the most telling first.
_NAMES = {
    "prompt": "prompttokens inputtokens contexttokens numprefilltokens prefilltokens requesttokens "
    "numprompttokens numinputtokens prompttokencount inputtokencount promptevalcount promptsize "
    "inputlength inputlen inputlens promptlength promptlen promptlens tokensin isl",
    "output": "outputtokens completiontokens generatedtokens numdecodetokens decodetokens "
    "responsetokens numoutputtokens numgeneratedtokens numgenerationtokens generationtokens "
    "outputtokencount candidatestokencount evalcount tokensize outputlength outputlen outputlens "
    "expectedoutputlen responselength responselen completionlength completionlen tokensout osl",
    "time": "arrived arrivedat arrival arrivaltime arrivaltimestamp timestamp requesttime "
    "starttime starttimes created createdat datetime time ts",
}
_RANKS = {
    name: (role, rank) for role, names in _NAMES.items() for rank, name in enumerate(names.split())
}
_UNITS_S = {
    **dict.fromkeys(("seconds", "secs", "sec", "s", "utc"), 1.0),
    **dict.fromkeys(("milliseconds", "ms"), 1e-3),
    "us": 1e-6,
    "ns": 1e-9,
}
WANTED = "such as prompt_tokens and output_tokens, or input_length and output_length"


class Columns(NamedTuple):
    """Positions among the names."""

    prompt: int
    output: int
    time: int | None
    # What a bare time counts.
    unit_s: float


@lru_cache(maxsize=256)
def find(names: Sequence[str]) -> Columns | None:
    """None unless both lengths are there. Of two names that are alike, the first counts."""
    plain = [re.sub(r"[\W_]", "", name).lower() for name in names]
    best: dict[str, tuple[int, int, float]] = {}
    for index, name in enumerate(plain):
        if meaning := _meaning(name):
            role, rank, unit_s = meaning
            best[role] = min(best.get(role, (rank, index, unit_s)), (rank, index, unit_s))
    if "prompt" not in best or "output" not in best:
        return None
    prompt, output = best["prompt"][1], best["output"][1]
    if "time" not in best:
        return Columns(prompt, output, None, 1)
    _, time, unit_s = best["time"]
    # Mooncake's traces, and those in their format, count milliseconds and do not say so.
    if (plain[time], plain[prompt]) == ("timestamp", "inputlength"):
        unit_s = 1e-3
    return Columns(prompt, output, time, unit_s)


def _meaning(name: str) -> tuple[str, int, float] | None:
    if name in _RANKS:
        return *_RANKS[name], 1
    for suffix, unit_s in _UNITS_S.items():
        role, rank = _RANKS.get(name.removesuffix(suffix), ("", 0))
        if role == "time":
            return role, rank, unit_s
    if name.endswith("tokens") and name[:-6] in _RANKS:
        return *_RANKS[name[:-6]], 1
    return None
