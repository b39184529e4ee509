"""Reads the small notations in Slurm's output."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from moorage.errors import BadInputError
from moorage.units import parse_size_bytes, parse_time_s


@lru_cache(maxsize=16384)
def node_names(hostlist: str, most: int | None = None) -> tuple[str, ...]:
    """With `most`, for text that a user may have written, a longer list raises ValueError."""
    if "[" not in hostlist:
        return tuple(name for name in hostlist.split(",") if name)
    if most is None:
        return tuple(NodeSet(hostlist, resolver=RESOLVER_NOGROUP))
    if sum(abs(int(b) - int(a)) for a, b in re.findall(r"(\d+)-(\d+)[],]", hostlist)) > most:
        raise ValueError(hostlist)
    try:
        names = NodeSet(hostlist, resolver=RESOLVER_NOGROUP)
    except NodeSetException as error:
        raise ValueError(hostlist) from error
    if len(names) > most:
        raise ValueError(hostlist)
    return tuple(names)


def hostlist(names: Iterable[str]) -> str:
    """As in `n[1-4]`."""
    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))


def instant(text: str) -> float | None:
    return float(text) if text.isdecimal() else None


def number(text: str) -> int:
    """Zero for one that is unset, which Slurm prints as `*` or near the top of 16 bits."""
    return int(text) if text.isdecimal() and text not in ("65534", "65535") else 0


def limit_s(text: str) -> float | None:
    """None for UNLIMITED and the like."""
    try:
        return parse_time_s(text)
    except BadInputError:
        return None


def over_time_s(text: str) -> float | None:
    """OverTimeLimit, which is in minutes. None where a partition leaves it to the cluster."""
    minutes = text.partition(" ")[0]
    return (
        math.inf if minutes == "UNLIMITED" else int(minutes) * 60 if minutes.isdecimal() else None
    )


def megabytes(text: str) -> int:
    if not text or text.isdecimal():
        return int(text or 0)
    return parse_size_bytes(text) >> 20


def counts(text: str) -> Counter[str]:
    """Generic resources or licences, as in `gres:gpu:a100:2(S:0),shard:8`."""
    found: Counter[str] = Counter()
    # What a job holds of a resource that has no device files.
    text = re.sub(r"\(CNT:(\d+)\)", r":\1", text)
    for item in filter(None, re.split("[,;]", re.sub(r"\(.*?\)", "", text))):
        words = [w for w in re.split("[:=*]", re.sub("^gres[:/]", "", item)) if w]
        count = 1
        if len(words) > 1 and re.fullmatch(r"\d+[KMGT]?", words[-1]):
            count = parse_size_bytes(words.pop())
        found[words[0]] += count
        if len(words) > 1 and words[1] != "no_consume":
            found[":".join(words[:2])] += count
    return found


def pairs(line: str) -> dict[str, str]:
    """The `Key=value` words of one line of `scontrol --oneliner`."""
    return dict(re.findall(r"(\w+)=(\S*)", line.replace("(null)", "")))
