"""Reads problems from JSON Lines: GSM8K's, MATH-500's, or a user's own."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from moorage.errors import BadInputError
from moorage.tables.source import MAX_BYTES, open_text
from moorage.units import printable

_QUESTION_KEYS = "question", "problem", "prompt"
_ANSWER_KEYS = "answer", "solution"
_ID_KEYS = "id", "unique_id"
# Numbers keep their digits.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")


class Problem(NamedTuple):
    # Its place in the file, from 1.
    number: int
    id: str | None
    question: str
    # None where it is not known, and so cannot be graded.
    answer: str | None


def read_problems(path: str) -> list[Problem]:
    problems: list[Problem] = []
    try:
        with open_text(path, MAX_BYTES) as (file, _):
            text = file.read()
        for at, entry in _entries(text):
            try:
                problems.append(_problem(len(problems) + 1, entry))
            except BadInputError as error:
                raise BadInputError(f"line {_line(text, at)}: {error}") from None
        if "\ufffd" in text:
            line = _line(text, text.index("\ufffd"))
            raise BadInputError(f"line {line}: it has bytes that are not UTF-8; save it as that")
        if not problems:
            raise BadInputError("it has no problems")
    except BadInputError as error:
        raise BadInputError(f"{printable(path)}: {error}") from None
    return problems


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1


def _entries(text: str) -> Iterator[tuple[int, object]]:
    """The values, with where each starts, whether they are on lines or in one list."""
    end = 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        try:
            entry, end = _DECODER.raw_decode(text, gap.end())
        except (json.JSONDecodeError, RecursionError) as error:
            fault = getattr(error, "msg", "nested too deeply")
            raise BadInputError(
                f"line {_line(text, gap.end())}: not JSON ({fault}); "
                'write {"question": ..., "answer": ...} on each line'
            ) from None
        yield gap.end(), entry


def _problem(number: int, entry: object) -> Problem:
    if not isinstance(entry, dict):
        raise BadInputError('not an object; write {"question": ..., "answer": ...}')
    fields = {key.strip().lower(): value for key, value in entry.items()}
    question = _text(fields, _QUESTION_KEYS)
    if question is None:
        keys = printable(", ".join(entry)) or "none"
        raise BadInputError(
            f"it has no text under question, problem or prompt; its keys are {keys}"
        )
    answer = _text(fields, _ANSWER_KEYS)
    # GSM8K's answers are worked solutions that end so.
    answer = answer and answer.rpartition("####")[2].strip()
    return Problem(number, _text(fields, _ID_KEYS), question, answer or None)


def _text(fields: dict[str, object], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        value = fields.get(key)
        if value is not None and not isinstance(value, str):
            raise BadInputError(f"its {key} is neither text nor a number")
        if value and value.strip():
            if re.search("[\ud800-\udfff]", value):
                raise BadInputError(f"its {key} has half of a Unicode character")
            return value.strip()
    return None
