"""From a file to a table, with the line of each key."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from moorage.errors import BadInputError
from moorage.toml.faults import Fault, FaultsError, KeyPath
from moorage.units import printable

_MAX_BYTES = 1 << 20
# Past this many, it is some other kind of file.
_MAX_SYNTAX_FAULTS = 20
_ASSIGNMENT = re.compile(r"\s*([\w.-]+)\s*([=:])\s*([^#]*?)\s*(#.*)?")
_QUOTES = "\"'\u2018\u2019\u201c\u201d\u201e"


@dataclass
class Document:
    table: dict[str, Any]
    text: str = ""
    # Those of syntax. `table` is read as if they had been mended as they say.
    faults: list[Fault] = field(default_factory=list)

    def line_of(self, path: KeyPath) -> int | None:
        """Of the key, or else of the nearest table around it."""
        around = (path[:length] for length in range(len(path), 0, -1))
        return next((self._lines[each] for each in around if each in self._lines), None)

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        lines: dict[KeyPath, int] = {}
        seen: Counter[KeyPath] = Counter()
        section: KeyPath = ()
        for number, statement, parsed in _statements(self.text):
            path: KeyPath = ()
            while isinstance(parsed, dict) and len(parsed) == 1:
                ((key, parsed),) = parsed.items()
                path += (key,)
            if statement.startswith("[["):
                seen[path] += 1
                path = section = (*path, seen[path] - 1)
            elif statement.startswith("["):
                section = path
            else:
                path = section + path
            for length in range(1, len(path) + 1):
                lines.setdefault(path[:length], number)
        return lines


def read(path: Path) -> Document:
    """Raises FileNotFoundError, for the caller to say where else it looked."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise BadInputError(f"{path}: over 1 MiB, so it is no settings file")
        text = content.decode("utf-8-sig")
    except FileNotFoundError:
        raise
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise BadInputError(f"{path}: not UTF-8 text; save it as UTF-8")
    return _parse(re.split(r"\r\n?|\n", text), str(path))


def _parse(lines: list[str], source: str) -> Document:
    """tomllib stops at the first fault, so each that is understood is mended, to reach the next."""
    faults: list[Fault] = []
    while len(faults) < _MAX_SYNTAX_FAULTS:
        text = "\n".join([*lines, ""])
        try:
            return Document(tomllib.loads(text), text, faults)
        except RecursionError:
            raise BadInputError(f"{source}: its brackets are nested too deeply") from None
        except ValueError as error:
            said = re.fullmatch(r"(.*) \(at (?:line (\d+), .*|end of document)\)", str(error))
            reason = said[1] if said else str(error)
            number = (
                int(said[2]) if said and said[2] else len("\n".join(lines).rstrip().split("\n"))
            )
        if faults and faults[-1].line == number:
            break
        message, mended = _mend(lines[number - 1], reason)
        faults.append(Fault(number, None, message))
        if mended is None:
            break
        lines[number - 1] = mended
    raise FaultsError(source, faults)


def _mend(line: str, reason: str) -> tuple[str, str | None]:
    """What to say, and what the line should have been."""
    shown = printable(line.strip(), 80)
    assignment = _ASSIGNMENT.fullmatch(line)
    if reason.startswith("Cannot declare"):
        return f"{shown} is there already; join the two, or write [{shown}] for each rule", None
    if reason.startswith("Cannot overwrite") and assignment:
        return f"{assignment[1]} is set twice; keep one", ""
    if line.lstrip().startswith((";", "//")):
        return f"{shown}: a comment starts with #", ""
    if line.lstrip().startswith("```"):
        return f"{shown}: Markdown, not TOML; take the line out", ""
    if assignment and not assignment[3]:
        return f"{assignment[1]} has no value; give one, or take the line out", ""
    if assignment and (value := _as_toml(assignment[3])):
        mended = f"{assignment[1]} = {value}"
        if mended.replace(" ", "") != re.sub(r"[ \t]|#.*", "", line):
            return f"{shown}: not TOML; write {printable(mended)}", mended
    return f"{printable(reason)}: {shown}", None


def _as_toml(value: str) -> str | None:
    if value.startswith("["):
        items = [item.strip().strip(_QUOTES) for item in value[1:-1].split(",") if item.strip()]
        is_plain = value.endswith("]") and not any(c in item for item in items for c in _QUOTES)
        return json.dumps(items, ensure_ascii=False) if is_plain else None
    if value.lower() in ("true", "false") or re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value):
        return value.lower()
    if re.fullmatch(r"\d+,\d{1,2}", value):
        return value.replace(",", ".")
    text = value.strip(_QUOTES)
    return None if set(text) & set(_QUOTES + "{") else json.dumps(text, ensure_ascii=False)


def _statements(text: str) -> Iterator[tuple[int, str, object]]:
    """tomllib keeps no positions. A statement is the shortest run of lines that parses alone."""
    pending: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        pending.append(line)
        if len(pending) > 1 and not re.search("[]}]|\"\"\"|'''", line):
            continue
        statement = "\n".join(pending)
        try:
            parsed = tomllib.loads(statement)
        except tomllib.TOMLDecodeError:
            continue
        if parsed:
            yield number - len(pending) + 1, statement.lstrip(), parsed
        pending = []
