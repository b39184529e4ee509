"""Numbers, moments and lengths of time, as logs and spreadsheets spell them.

An empty or unknown value is NaN. One that cannot be read raises ValueError.
"""

import contextlib
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache

from moorage.errors import BadInputError
from moorage.units import UNIT_S, printable

_NO_VALUE = frozenset({
    "", "-", "--", "n/a", "na", "#n/a", "nan", "nat", "none", "null", "(null)", "\\n", "unknown",
    "unlimited", "infinite", "invalid", "partition_limit", "partition+",
})  # fmt: skip

# The last is what becomes of a no-break space that was not saved as UTF-8.
_GROUPING = re.compile("[ '\u2019\u00a0\u202f\u2009\ufffd]")
_EITHER_MARK = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_BY_MARK = {
    ".": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}
_SLURM_COUNT = re.compile(r"(\d+(?:\.\d+)?)([KM])")
_ROUNDED_EPOCH = re.compile(r"\d[.,]\d{0,8}E\+(09|12)")

_CLOCK_TIME = re.compile(r"(?:(\d+)(?:-| ?d(?:ays?)?,? ?))?(\d+):(\d\d?)(?::(\d\d?))?([.,]\d+)?")
_WITH_UNITS = re.compile(r"(\d+(?:\.\d+)?) ?(d|h|m|s)(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?)?")

_TIME_OF_DAY = re.compile(
    r"[T_-]?(?<![\d:])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?|((?-i:Z|[A-Z]{1,3}T|UTC))\b)?",
    re.IGNORECASE,
)
# Zones that change their clocks: a job that runs across the change would be an hour out.
_ZONE_HOURS = {
    "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "BST": 1, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3,
    "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
}  # fmt: skip
_DAY_AND_MONTH = re.compile(r"(?<![\d/.-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)\b")
# No Unix time of this century has 12 or 14 digits.
_COMPACT = re.compile(r"((?:19|20)\d{6})[T_ ]?(\d{4}(?:\d\d)?Z?)")
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(st|nd|rd|th)\b")
_DATE_FORMATS = (
    "%Y %m %d", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y",
)  # fmt: skip
# A Unix time in seconds stays below this for three thousand years; larger ones are in ms, us or ns.
_FINER_ABOVE = 1e11


class AmbiguousError(BadInputError):
    """A value has two readings, and nothing so far tells which is meant."""


class Spelling:
    """One file's habits. `decimal` is `.` or `,`; None, as for `day_first`, is not yet known."""

    def __init__(self, day_first: bool | None, decimal: str | None, point_is_decimal: bool) -> None:
        self.day_first, self.decimal = day_first, decimal
        self._point_is_decimal = point_is_decimal
        self.met_minutes_and_seconds = False

    def learn(self, texts: Iterable[str]) -> None:
        """Settles what it can from values that have one reading only."""
        orders: set[bool] = set()
        marks: set[str] = set()
        for text in texts:
            if date := _DAY_AND_MONTH.search(text):
                if (int(date[1]) > 12) != (int(date[3]) > 12):
                    orders.add(int(date[1]) > 12)
            elif len(fits := [m for m, form in _BY_MARK.items() if form.fullmatch(text)]) == 1:
                marks.update(fits)
        if self.day_first is None and len(orders) == 1:
            self.day_first = orders.pop()
        if self.decimal is None and len(marks) == 1:
            self.decimal = marks.pop()

    def number(self, text: str) -> float:
        if text.isdecimal():
            return float(text)
        if text.lower() in _NO_VALUE:
            return math.nan
        text = _GROUPING.sub("", text)
        marks = self.decimal or ".,"
        either = self.decimal is None and _EITHER_MARK.fullmatch(text)
        if either and (either[1] == "," or not self._point_is_decimal):
            raise AmbiguousError(
                f"{text} may have a decimal mark or a thousands separator; "
                "say which mark is decimal with --decimal=point or --decimal=comma"
            )
        for mark in marks:
            if _BY_MARK[mark].fullmatch(text):
                return float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        raise ValueError(text)

    def count(self, text: str) -> float:
        """Without --noconvert, sacct writes 1,536 nodes as 1.50K."""
        if text[-1:] in "KM" and (short := _SLURM_COUNT.fullmatch(text)):
            return round(float(short[1]) * (1 << (10 if short[2] == "K" else 20)))
        if not text.isdecimal():
            self.learn_from_count(text)
        return self.number(text)

    def learn_from_count(self, text: str) -> None:
        """Nodes are whole, so the mark in 1.024 parts thousands."""
        if self.decimal is None and _EITHER_MARK.fullmatch(text) and not text.endswith("000"):
            self.decimal = "," if "." in text else "."

    def seconds(self, text: str, unit_s: float) -> float:
        """`unit_s` is what a bare number counts."""
        if text.endswith("+") and "-" in text:
            # The padded layout cuts the seconds off ten days and more.
            text = text.rstrip(":+")
        if clock := _CLOCK_TIME.fullmatch(text):
            days, first, second, third, fraction = clock.groups()
            if third is None and days is None:
                self.met_minutes_and_seconds = True
                first, second, third = "0", first, second
            whole = int(days or 0) * 86400 + int(first) * 3600 + int(second) * 60 + int(third or 0)
            return whole + float(fraction.replace(",", ".")) if fraction else whole
        try:
            return self.number(text) * unit_s
        except AmbiguousError:
            raise
        except ValueError:
            # `1h 30m`, `90 min`, or ISO 8601's `PT1H30M`.
            spelled = text.lower()
            if _WITH_UNITS.sub("", spelled).strip("pt, ") or not any(map(str.isdecimal, text)):
                raise
            return sum(float(n) * UNIT_S[unit] for n, unit in _WITH_UNITS.findall(spelled))

    def moment(self, text: str, unit_s: float = 1) -> float:
        """Seconds since 1970 or since the log's start. A time without a zone is taken as UTC."""
        if len(text) >= 12 and (compact := _COMPACT.fullmatch(text)):
            read = datetime.fromisoformat(f"{compact[1]}T{compact[2]}")
            return read.replace(tzinfo=UTC).timestamp()
        if len(text) >= 10 and text[4] == "-":
            with contextlib.suppress(ValueError):
                read = datetime.fromisoformat(text)
                return (read if read.tzinfo else read.replace(tzinfo=UTC)).timestamp()
        if "E+" in text and _ROUNDED_EPOCH.fullmatch(text):
            raise BadInputError(
                f"a spreadsheet has rounded the time {text}; format the column as whole numbers"
            )
        try:
            value = self.number(text) if ":" not in text else None
        except AmbiguousError:
            raise
        except ValueError:
            value = None
        if value is None:
            return self._spelled_moment(text)
        value *= unit_s
        while _FINER_ABOVE < value < math.inf:
            value /= 1000
        return value

    def _spelled_moment(self, text: str) -> float:
        clock = _TIME_OF_DAY.search(text)
        if clock is None:
            return _midnight(text, self.day_first)
        hours, minutes, seconds, half, sign, zone_hours, zone_minutes, zone = clock.groups()
        hour = int(hours) % 12 + 12 * (half.lower() == "p") if half else int(hours)
        if hour > 24 or int(minutes) > 59:
            raise ValueError(text)
        zone_s = int(zone_hours or 0) * 3600 + int(zone_minutes or 0) * 60
        return (
            _midnight(f"{text[: clock.start()]} {text[clock.end() :]}", self.day_first)
            + hour * 3600
            + int(minutes) * 60
            + float((seconds or "0").replace(",", "."))
            - (-zone_s if sign == "-" else zone_s)
            - _ZONE_HOURS.get(zone, 0) * 3600
        )


@lru_cache(maxsize=4096)
def _midnight(text: str, day_first: bool | None) -> float:
    if date := _DAY_AND_MONTH.fullmatch(text.strip(", ")):
        first, second, year = int(date[1]), int(date[3]), int(date[4])
        if day_first is None and date[2] != "." and first != second and max(first, second) <= 12:
            raise AmbiguousError(
                f"{printable(text.strip())} may have its day or its month first; "
                "say which with --dates=day-first or --dates=month-first"
            )
        if day_first is None:
            day_first = second <= 12
        day, month = (first, second) if day_first else (second, first)
        if year < 100:
            year += 2000 if year < 70 else 1900
        return datetime(year, month, day, tzinfo=UTC).timestamp()
    words = " ".join(re.findall(r"\d+|[a-z]+", _WEEKDAY.sub(" ", text.lower())))
    for form in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    raise ValueError(text)
