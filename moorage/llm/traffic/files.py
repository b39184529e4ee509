"""Reads a trace of requests, whatever its format."""

import os
import re
from functools import partial
from typing import IO

from moorage.errors import BadInputError
from moorage.llm.traffic import objects, records, table
from moorage.llm.traffic.presets import PRESETS
from moorage.llm.traffic.requests import Traffic
from moorage.tables import source
from moorage.units import printable

# Azure's traces of a week are over a gigabyte.
_MAX_BYTES = 4 << 30
_HEAD_CHARACTERS = 1 << 16
# A prompt in a table's cell may hold JSON, but with its quotes doubled.
_JSON = re.compile(r'^\s*(\[\s*)?\{\s*"(?!"[^:])', re.MULTILINE)


def read(path: str) -> Traffic:
    name = "standard input" if path == "-" else printable(os.path.basename(path))
    if path != "-" and not os.path.lexists(path):
        raise BadInputError(
            f"{printable(path)}: no such file, and no preset ({', '.join(PRESETS)})"
        )
    try:
        with source.open_bytes(path, _MAX_BYTES) as file:
            return records.read(file, name) if records.is_record(file) else _read_text(file, name)
    except BadInputError as error:
        raise BadInputError(f"{printable(path)}: {error}") from None


def _read_text(file: IO[bytes], name: str) -> Traffic:
    with source.as_text(file, _MAX_BYTES) as (text, size_bytes):
        lines = partial(source.lines, text, size_bytes, None)
        head = text.read(_HEAD_CHARACTERS)
        if not head.strip():
            raise BadInputError("it is empty")
        if _JSON.search(head):
            return objects.read(text, lines, name)
        return table.read(lines, name)
