"""Finds, in a script's text, what it does to users' processes and files. Nothing is run."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Harm = Literal["kills", "may kill", "ends sessions", "wipes"]

_FLUSHER_NAME, _FLUSHER_LINE = "python3", "python3 -I -m moorage.checkpoint.flusher"
_USER_OPTION = re.compile(r"-\d*[a-z]*[uUG]|--(e?uid|user|group)\b")
_VALUED = re.compile(r"-\d*[a-z]*[uUG]|-[gPstFoy]|--(e?uid|user|group|signal|older-than)")
# These pick a job's own processes.
_NARROWING = re.compile(r"-[gPsF].*|--(parent|pgroup|session|pidfile|cgroup|ns).*")
_LISTS = re.compile(r"\b(pgrep|ps)\b.*\s(-\w*[uU]|--(e?uid|user))|\bps\b.*\|.*(USER|UID)")
# Not one that only probes, or that names a daemon's pid file.
_KILLS = re.compile(r"\bkill\b(?!\s+-0)(?!.*\.pid\b)")
_DELETES = re.compile(r"\brm\b|\bfind\b.*-delete|\brmtree\b|\btmpwatch\b")
_BY_NAME = re.compile(r"-i?(name|path|regex)")
_TALKS = re.compile(r"\s*(echo|printf|print|logger|log\w*(?<!loginctl))\b[^|;&`]*")
# A kill this near to a mention of Moorage is taken to make an exception for it.
_NEAR_LINES = 4


@dataclass(frozen=True)
class Act:
    number: int
    line: str
    harm: Harm
    # The paths, for one that wipes.
    targets: tuple[str, ...] = ()
    # Whether it picks the files there by name.
    is_filtered: bool = False


def live_lines(text: str, path: Path) -> list[tuple[int, str]]:
    """Less comments and messages, with continuations joined and known folders filled in."""
    variables: dict[str, str] = {}
    lines, pending, start = [], "", 1
    for number, raw in enumerate(text.split("\n"), 1):
        start = start if pending else number
        pending += re.sub(r"(^|\s)#.*", "", raw).rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1] + " "
            continue
        own = r"\$\(dirname [^)]*(\$\{?0|BASH_SOURCE)[^)]*\)|\$\{0%/\*\}"
        line, pending = re.sub(own, lambda _: str(path.parent), pending), ""
        line = re.sub(r"\$\{?(\w+)\b\}?", lambda found: variables.get(found[1], found[0]), line)
        if assigned := re.fullmatch(r"""\s*(?:export )?(\w+)=["']?(/[^\s"';]{0,200})["']?""", line):
            variables[assigned[1]] = assigned[2]
        elif line.strip() and not _TALKS.fullmatch(line):
            lines.append((start, line.strip()))
    return lines


def words_of(command: str) -> list[str]:
    """Loosely, so that a Python list reads as a shell command does."""
    return re.sub(r"[\"']", "", re.sub(r"""["'],\s*|[\[(](?=["'])|\]\)""", " ", command)).split()


def acts(lines: list[tuple[int, str]]) -> Iterator[Act]:
    sparing = [number for number, line in lines if re.search(r"moorage(-node|\.checkpoint)", line)]
    kills_at = [number for number, line in lines if _KILLS.search(line)]
    for number, line in lines:
        is_spared = any(abs(number - other) <= _NEAR_LINES for other in sparing)
        commands = [words_of(part) for part in re.split(r"&&|\|\||[;|`]|\$\(", line)]
        if not is_spared and any(map(_kills_a_flusher, commands)):
            yield Act(number, line, "kills")
        elif not is_spared and _LISTS.search(line) and any(at >= number for at in kills_at):
            yield Act(number, line, "kills" if number in kills_at else "may kill")
        elif re.search(
            r"\bloginctl\b.*\b(terminate|kill)-user|\bsystemctl\b.*\buser-.*slice", line
        ):
            yield Act(number, line, "ends sessions")
        elif pipes := [pipe for pipe in re.split(r"&&|\|\||;", line) if _DELETES.search(pipe)]:
            words = words_of(re.sub(r"[|`]|\$\(", " ", " ".join(pipes)))
            paths = tuple(word for word in words if word.startswith("/"))
            yield Act(number, line, "wipes", paths, any(map(_BY_NAME.fullmatch, words)))


def covers(target: str, folder: Path) -> bool:
    """Whether wiping `target`, which may be a pattern, empties the folder."""
    pattern = target.rstrip("*").rstrip("/") if target.endswith(("/*", "/")) else target
    return any(fnmatch.fnmatch(str(each), pattern) for each in (folder, *folder.parents[:-1]))


def _kills_a_flusher(words: list[str]) -> bool:
    for at, word in enumerate(words):
        program = word.rpartition("/")[2].rpartition("(")[2]
        rest = re.sub(r"\s\d?&?>.*", "", " ".join(["", *words[at + 1 :]])).split()
        if program in ("slay", "skill") or (program == "kill" and rest[1:][-1:] == ["-1"]):
            return True
        if program in ("pkill", "killall"):
            return _selects_a_flusher(program, rest)
    return False


def _selects_a_flusher(program: str, words: list[str]) -> bool:
    if "-0" in words:
        return False
    if program == "pkill" and any(map(_NARROWING.fullmatch, words)):
        return False
    names = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not word.startswith("-") and not _VALUED.fullmatch(before) and word not in "&)}"
    ]
    if not names:
        return any(map(_USER_OPTION.match, words))
    shown = _FLUSHER_LINE if {"-f", "--full"} & set(words) else _FLUSHER_NAME
    return any(name in (".", ".*") or name.strip("^$") in shown for name in names)
