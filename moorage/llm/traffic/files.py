"""Reads a trace of requests, whatever its format."""

import os
import re
from functools import partial

from moorage.errors import BadInputError
from moorage.llm.traffic import objects, table
from moorage.llm.traffic.presets import PRESETS
from moorage.llm.traffic.requests import Traffic
from moorage.tables import source
from moorage.units import printable

# Azure's traces of a week are over a gigabyte.
_MAX_BYTES = 4 << 30
_HEAD_CHARACTERS = 1 << 16
_JSON = re.compile(r'^\s*(\[\s*)?\{\s*"', re.MULTILINE)


def read(path: str) -> Traffic:
    name = "standard input" if path == "-" else printable(os.path.basename(path))
    if path != "-" and not os.path.lexists(path):
        raise BadInputError(
            f"{printable(path)}: no such file, and no preset ({', '.join(PRESETS)})"
        )
    try:
        with source.open_text(path, _MAX_BYTES) as (text, size_bytes):
            lines = partial(source.lines, text, size_bytes, None)
            head = text.read(_HEAD_CHARACTERS)
            if not head.strip():
                raise BadInputError("it is empty")
            if _JSON.search(head):
                return objects.read(text, lines, name)
            return table.read(lines, name)
    except BadInputError as error:
        raise BadInputError(f"{printable(path)}: {error}") from None
