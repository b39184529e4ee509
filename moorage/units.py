"""Times, sizes and other people's text, read and written the way people do."""

import re
import time

from moorage.errors import BadInputError

UNIT_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = re.compile(r"(?:\d+(?:\.\d+)?[dhms])+", re.ASCII)
_SLURM_FORM = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_SIZE = re.compile(
    r"(\d{1,20}(?:\.\d*)?|\.\d+) ?"
    r"(?:(kilo|mega|giga|tera|peta|[kmgtp](?:[ie]bi|i)?))?(?:b|bytes?)?",
    re.ASCII,
)
_SPELLED_PART = re.compile(r"(\d{1,12}(?:\.\d+)?|\.\d+) ?([a-z]+)\.?(?:,? and |, | |)", re.ASCII)
_SPELLED_UNIT_S = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}


def parse_time_s(text: str) -> float:
    """Read `90s`, `1h30m` or one of Slurm's forms, in which a bare number is minutes.

    job_submit.lua reads `--urgent` by the same rules, and a test holds the two together.
    """
    spelled = text.strip().lower()
    if _WITH_UNITS.fullmatch(spelled):
        parts = re.findall(r"([\d.]+)([dhms])", spelled)
        return sum(float(count) * UNIT_S[unit] for count, unit in parts)
    if match := _SLURM_FORM.fullmatch(spelled):
        days, *rest = match.groups()
        counts = [float(count) for count in rest if count is not None]
        units = "hms" if days is not None or len(counts) == 3 else "ms"
        seconds = sum(count * UNIT_S[unit] for count, unit in zip(counts, units, strict=False))
        return float(days or 0) * UNIT_S["d"] + seconds
    raise BadInputError(f"{printable(text)}: not a time; write 90s, 5m or 1:30:00")


def parse_spelled_time_s(text: str) -> float:
    """As `parse_time_s`, and also `5 min` or `1 hour, 30 minutes`, which no flag can hold."""
    spelled = " ".join(text.lower().split())
    parts = _SPELLED_PART.findall(spelled)
    is_whole = parts and not _SPELLED_PART.sub("", spelled)
    if is_whole and all(unit in _SPELLED_UNIT_S for _, unit in parts):
        return sum(float(count) * _SPELLED_UNIT_S[unit] for count, unit in parts)
    if re.fullmatch(r"0+\.0*", spelled):
        return 0
    if re.search(r"\d{13}", spelled):
        raise BadInputError(f"{printable(text, 40)}: too long a time")
    return parse_time_s(text)


def parse_size_bytes(text: str) -> int:
    """Read `512M`, `1.5 GiB`, `8 gigabytes` or a bare count of bytes. As in Slurm, K is 1,024."""
    match = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise BadInputError(f"{printable(text)}: not a size; write 512M or 8G")
    return int(float(match[1]) * (1 << 10 * " kmgtp".index((match[2] or " ")[0])))


def parse_rate_bytes(text: str) -> int:
    """Read `500M` or `500 MB/s`, as bytes a second."""
    if re.search(r"[KMGT]i?b\s*/|bps|bit", text):
        raise BadInputError(f"{printable(text)}: that reads as bits; write bytes, as in 500 MB/s")
    return parse_size_bytes(re.sub(r"(?i)\s*(?:/\s*s(?:ec(?:ond)?)?|(?<=b)ps)\s*$", "", text))


def parse_numbers(text: str) -> frozenset[int]:
    """Read `0-3,8`, as the kernel lists CPUs and NUMA nodes."""
    numbers: set[int] = set()
    for part in filter(None, "".join(text.split()).split(",")):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part, re.ASCII)
        if not match or int(match[2] or match[1]) < int(match[1]) or re.search(r"\d\s+\d", text):
            raise BadInputError(f'"{printable(text)}", which is no list of numbers')
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(numbers)


def format_time(seconds: float) -> str:
    """`0.4 s`, `45 s`, `12 min` or `6.5 h`."""
    if seconds < 0.095:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{round(seconds / 3600, 1):g} h"


def format_size(size_bytes: int) -> str:
    """`512 B` or `1.5 GiB`."""
    power = min((size_bytes.bit_length() - 1) // 10, 4)
    return f"{size_bytes / 1024**power:.1f} {' KMGT'[power]}iB" if power > 0 else f"{size_bytes} B"


def format_clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def format_work(node_s: float) -> str:
    """`90 node-seconds` or `12.5 node-hours`."""
    if node_s < 3600:
        return format_count(round(node_s), "node-second")
    return f"{node_s / 3600:,.1f} node-hours"


def printable(text: str, limit: int = 200) -> str:
    """Users' text as one short line, safe for a terminal or a log."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "..." if len(text) > limit else shown
