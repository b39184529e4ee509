"""Which searches a run is asked for: its budgets, its strategies and its share of the problems."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from moorage.errors import BadInputError
from moorage.llm.search.problems import Problem
from moorage.policies.reasoning import STRATEGIES
from moorage.units import printable

_MOST_TOKENS = 10_000_000
# As in 16,384.
_GROUPED = re.compile(r"(?<![\d.])\d{1,2},\d{3}(?![\d.kK])")


class Task(NamedTuple):
    problem: Problem
    strategy: str
    budget: int


def _items(lists: Sequence[str]) -> list[str]:
    return [item.strip().lower() for each in lists for item in each.split(",")]


def parse_budgets(lists: Sequence[str]) -> list[int]:
    budgets = set()
    for item in _items(lists):
        # No leading zero, which is what 128,000 would leave.
        match = re.fullmatch(r"([1-9]\d{0,8})|(\d{1,6}(?:\.\d{1,3})?)k", item, re.ASCII)
        tokens = match and int(match[1] or round(1000 * float(match[2])))
        if not tokens or tokens > _MOST_TOKENS:
            raise BadInputError(
                f"--budget={printable(','.join(lists))}: write counts of tokens, up to "
                f"{_MOST_TOKENS // 1000}k, as in 3000 or 3k,5k,10k"
            )
        budgets.add(tokens)
    if grouped := next(filter(None, map(_GROUPED.search, lists)), None):
        thousands, rest = grouped[0].split(",")
        raise BadInputError(
            f"--budget={grouped[0]}: one count or two? Write {thousands}{rest}, "
            f"or --budget={thousands} --budget={rest}"
        )
    return sorted(budgets)


def parse_strategies(lists: Sequence[str]) -> list[str]:
    names = _items(lists)
    for name in names:
        if name not in (*STRATEGIES, "all"):
            raise BadInputError(
                f"--strategy={printable(name)}: write {', '.join(STRATEGIES)} or all"
            )
    return [name for name in STRATEGIES if name in names or "all" in names]


def parse_shard(text: str) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
    if not match or int(match[1]) >= int(match[2]):
        raise BadInputError(
            f"--shard={printable(text)}: write I/N, with I from 0 to N-1, as in 0/4"
        )
    return slice(int(match[1]), None, int(match[2]))


def digest(problems: Sequence[Problem]) -> str:
    texts = (text or "" for each in problems for text in (each.question, each.answer))
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode())
