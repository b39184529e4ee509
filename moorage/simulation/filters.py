"""Picks jobs from a log: `qos=high,nodes<=64`. A job matches a filter if it meets all its terms."""

import fnmatch
import operator
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moorage.errors import BadInputError
from moorage.simulation.trace import LABELS, Trace
from moorage.units import parse_time_s, printable

Mask = NDArray[np.bool_]

_TERM = re.compile(r"\s*(\w+)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_COMPARE = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_KEYS = ("id", *LABELS, "nodes", "run", "limit")


def matching(trace: Trace, filters: Sequence[str], flag: str) -> Mask:
    """The jobs that match any of the filters. One that matches none is a mistake."""
    picked = np.zeros(len(trace), dtype=np.bool_)
    for text in filters:
        try:
            mask = np.logical_and.reduce([_term(trace, term) for term in text.split(",")])
            if not mask.any():
                raise BadInputError("no job of the log matches")
        except BadInputError as error:
            raise BadInputError(f"{flag}={printable(text)}: {error}") from None
        picked |= mask
    return picked


def _term(trace: Trace, term: str) -> Mask:
    parts = _TERM.fullmatch(term)
    if not parts or parts[1].lower() not in _KEYS:
        raise BadInputError(
            f"write terms such as qos=high,nodes<=64, on {', '.join(_KEYS[:-1])} or {_KEYS[-1]}"
        )
    key, sign, value = parts[1].lower(), parts[2], parts[3]
    if key == "nodes":
        if not re.fullmatch(r"\d+(\.\d+)?", value, re.ASCII):
            raise BadInputError(f"{printable(value)} is not a count of nodes")
        return np.asarray(_COMPARE[sign](trace.size / (trace.per_node or 1), float(value)))
    if key in ("run", "limit"):
        column = trace.run_s if key == "run" else trace.limit_s
        return np.asarray(_COMPARE[sign](column, parse_time_s(value)))
    if sign not in ("=", "==", "!="):
        raise BadInputError(f"{key} is text, so it takes = or !=")
    if key != "id" and key not in trace.labels:
        has = ", ".join(["id", *trace.labels, "nodes", "run", "limit"])
        raise BadInputError(f"the log has no {key}; it has {has}")
    texts = trace.ids if key == "id" else trace.labels[key]
    counts = Counter(texts)
    wanted = {
        text
        for pattern in value.split("|")
        for text in counts
        if text == pattern or fnmatch.fnmatchcase(text, pattern)
    }
    if not wanted and sign != "!=":
        common = ", ".join(printable(text, 30) for text, _ in counts.most_common(8) if text)
        raise BadInputError(f"no job has that {key}; the commonest are {common}")
    return np.array([(text in wanted) != (sign == "!=") for text in texts], dtype=np.bool_)
