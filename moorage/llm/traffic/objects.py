"""Traces in JSON: an object a line, a list of objects, or `vllm bench serve`'s lists."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import IO, Any

from moorage.errors import BadInputError
from moorage.llm.traffic import columns
from moorage.llm.traffic.requests import Collector, Traffic
from moorage.llm.traffic.table import Lines
from moorage.tables.values import Spelling
from moorage.units import printable

# OpenAI's batch results have their counts in response.body.usage.
_DEEPEST = 4
_SPELLING = Spelling(None, None, point_is_decimal=True)


def read(text: IO[str], lines: Lines, name: str) -> Traffic:
    text.seek(0)
    first = text.readline().strip()
    if first.startswith("{") and first.endswith("}") and text.read(4096).strip():
        return _collect(_by_line(lines), Collector()).finish(name)
    text.seek(0)
    try:
        # Not msgspec, since Python's tools write Infinity and NaN.
        whole = json.loads(text.read())
    except (ValueError, RecursionError) as error:
        if not any(isinstance(value, dict) and columns.find(tuple(_flat(value)))
                   for _, value in itertools.islice(_by_line(lines), 10_000)):  # fmt: skip
            raise BadInputError(f"it is not JSON ({error})") from None
        return _collect(_by_line(lines), Collector()).finish(name)
    return _collect(enumerate(_items(whole), 1), Collector("request")).finish(name)


def _by_line(lines: Lines) -> Iterator[tuple[int, object]]:
    for at, line in enumerate(lines(), 1):
        if line := line.strip(" \t\n,\ufeff"):
            try:
                yield at, json.loads(line)
            except (ValueError, RecursionError):
                yield at, None


def _items(whole: object) -> list[object]:
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else []
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    if found := columns.find(tuple(lists)):
        names = [list(lists)[index] for index in found[:3] if index is not None]
        if len({len(lists[name]) for name in names}) > 1:
            raise BadInputError(f"its lists {printable(', '.join(names))} differ in length")
        rows = zip(*(lists[name] for name in names), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if "total_input_tokens" in whole:
        raise BadInputError("it has only totals; run vllm bench serve with --save-detailed")
    # A list under one key, such as `data` or `requests`.
    for items in lists.values():
        if items and isinstance(items[0], dict) and columns.find(tuple(_flat(items[0]))):
            return items
    return [whole]


def _flat(value: dict[str, Any], depth: int = 1) -> dict[str, object]:
    """Plain values by their own keys, the shallowest first."""
    flat = {key: item for key, item in value.items() if not isinstance(item, dict)}
    for item in value.values():
        if isinstance(item, dict) and depth < _DEEPEST:
            flat = _flat(item, depth + 1) | flat
    return flat


def _collect(values: Iterable[tuple[int, object]], requests: Collector) -> Collector:
    for at, value in values:
        if not isinstance(value, dict):
            requests.skip("not a JSON object", at)
            continue
        # In a server's record that another tool has saved anew, its tokens would pass for lengths.
        if value.get("kind") == "step":
            continue
        flat = _flat(value)
        found = columns.find(tuple(flat))
        if found is None:
            requests.skip("no lengths", at, f"it needs keys {columns.WANTED}")
            continue
        cells = list(flat.values())
        time = None if found.time is None else cells[found.time]
        try:
            lengths = _number(cells[found.prompt]), _number(cells[found.output])
            requests.add(at, *lengths, _moment(time, found.unit_s))
        except (ValueError, OverflowError):
            requests.skip("unreadable", at)
    return requests


def _number(value: object) -> float:
    if value is None:
        return math.nan
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(value)
    return _SPELLING.number(value.strip()) if isinstance(value, str) else float(value)


def _moment(value: object, unit_s: float) -> float:
    try:
        text = value.strip() if isinstance(value, str) else repr(_number(value))
        return _SPELLING.moment(text, unit_s)
    except (ValueError, OverflowError):
        return math.nan
