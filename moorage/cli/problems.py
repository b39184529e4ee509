"""Reads planning problems from a JSON file, and says exactly what is wrong with a bad one."""

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from moorage.errors import BadInputError
from moorage.policies.preemption import KILL, Candidate, Option
from moorage.units import printable

# Over 100,000 jobs; what is larger is some other file, or a stream without an end.
_MOST_BYTES = 64 << 20
# Past this a float no longer holds every whole number.
_MOST_NUMBER = 2**53
_QUOTED_NUMBER = re.compile(r"\s*[+-]?\d{1,30}(\.\d+)?([eE][+-]?\d+)?\s*", re.ASCII)


@dataclass(frozen=True)
class Problem:
    title: str  # its place in a list, with its name if it has one; empty when it stands alone
    need: int
    deadline_s: int
    candidates: tuple[Candidate, ...]


def read_problems(source: str) -> Problem | list[Problem]:
    """One problem or a list, as the file has it. The source `-` is standard input."""
    where = "standard input" if source == "-" else printable(source)
    document = _parse(_read(source, where), where)
    if not isinstance(document, list):
        return _problem(_Entry(document, where), "")
    problems = []
    for number, value in enumerate(document, 1):
        title = f"problem {number}"
        if isinstance(value, dict) and isinstance(name := value.get("name"), str):
            title += f" ({printable(name)})"
        problems.append(_problem(_Entry(value, f"{where}: {title}"), title))
    return problems


def _read(source: str, where: str) -> bytes:
    try:
        with sys.stdin.buffer if source == "-" else Path(source).open("rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"{where}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise BadInputError(f"{where}: larger than {_MOST_BYTES >> 20} MiB; split the list")
    if not data.strip():
        raise BadInputError(f'{where}: empty; write a problem with "need", "deadline" and "jobs"')
    return data


def _parse(data: bytes, where: str) -> object:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        members: dict[str, object] = {}
        for key, value in pairs:
            members[key] = _Repeated if key in members else value
        return members

    try:
        # Given bytes, the standard reader finds UTF-16 and a byte-order mark by itself.
        return json.loads(data, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        fault = f"line {error.lineno}, column {error.colno}: not JSON: {error.msg}"
    except UnicodeDecodeError as error:
        fault = f"byte {error.start}: not UTF-8 or UTF-16 text; save it as UTF-8"
    except RecursionError:
        fault = "nested too deeply to be a problem"
    except ValueError:
        fault = "holds a number with too many digits"
    raise BadInputError(f"{where}: {fault}")


class _Repeated:
    """Stands for the value of a key that is given twice, which matters only if the key is read."""


class _Entry:
    """A JSON object that knows where in the file it is."""

    def __init__(self, value: object, where: str) -> None:
        if not isinstance(value, dict):
            raise BadInputError(f"{where}: {_shown(value)}: not an object; write {{...}}")
        self._members: dict[str, object] = value
        self.where = where

    def fault(self, key: str, advice: str) -> BadInputError:
        return BadInputError(f"{self.where}: {key}={_shown(self._members[key])}: {advice}")

    def number(self, key: str) -> float:
        value = self._value(key)
        if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value):
            value = float(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.fault(key, "not a number; write one such as 60 or 1.5")
        if not 0 <= value < _MOST_NUMBER:
            raise self.fault(key, "out of range; write a finite number from 0 to 9e15")
        return int(value) if value == int(value) else value

    def count(self, key: str) -> int:
        if not isinstance(value := self.number(key), int):
            raise self.fault(key, "not a whole number; count whole nodes")
        return value

    def seconds(self, key: str, rounded: Callable[[float], int]) -> int:
        return rounded(self.number(key))

    def name(self, key: str) -> str:
        value = self._value(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
            raise self.fault(key, "not a name; write some text or a whole number")
        if any("\ud800" <= character <= "\udfff" for character in str(value)):
            raise self.fault(key, "not valid Unicode; remove the lone surrogate")
        return str(value)

    def entries(self, key: str, noun: str, *, optional: bool = False) -> list["_Entry"]:
        if optional and self._members.get(key) is None and not self._misspelt(key):
            return []
        if not isinstance(values := self._value(key), list):
            raise self.fault(key, "not a list; write [...]")
        return [
            _Entry(value, f"{self.where}: {noun} number {number}")
            for number, value in enumerate(values, 1)
        ]

    def _value(self, key: str) -> object:
        if key not in self._members:
            hint = "".join(f"; rename {_shown(other)}" for other in self._misspelt(key))
            raise BadInputError(f'{self.where}: "{key}" is missing{hint}')
        if self._members[key] is _Repeated:
            raise BadInputError(f'{self.where}: "{key}" is given twice; keep one')
        return self._members[key]

    def _misspelt(self, key: str) -> list[str]:
        """Other keys are ignored, but ignoring "Options" would kill jobs that can checkpoint."""
        letters = key.replace("_", "")
        others = (other for other in self._members if other != key)
        return [other for other in others if re.sub(r"[\W_]", "", other).lower() == letters]


def _problem(entry: _Entry, title: str) -> Problem:
    # Fractions of a second are rounded the safe way: a plan never overruns the deadline as written.
    need, deadline_s = entry.count("need"), entry.seconds("deadline", math.floor)
    candidates = tuple(_candidate(job, entry.where) for job in entry.entries("jobs", "job"))
    _refuse_repeats((candidate.id for candidate in candidates), entry.where, "id", "job")
    return Problem(title, need, deadline_s, candidates)


def _candidate(entry: _Entry, problem: str) -> Candidate:
    job_id = entry.name("id")
    entry.where = f"{problem}: job {printable(job_id)}"
    options = tuple(map(_option, entry.entries("options", "option", optional=True)))
    _refuse_repeats((option.name for option in options), entry.where, "name", "option")
    return Candidate(job_id, entry.count("nodes"), entry.number("kill_loss"), options)


def _option(entry: _Entry) -> Option:
    if (name := entry.name("name")) == KILL:
        raise entry.fault("name", "every job can be killed, at its kill_loss; choose another name")
    return Option(name, entry.seconds("seconds", math.ceil), entry.number("loss"))


def _refuse_repeats(names: Iterable[str], where: str, key: str, noun: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInputError(
                f"{where}: {key}={_shown(name)}: used by {count} {noun}s; give each its own"
            )


def _shown(value: object) -> str:
    if isinstance(value, list | dict):
        return "[...]" if isinstance(value, list) else "{...}"
    return printable(json.dumps(value, ensure_ascii=False), 60)
