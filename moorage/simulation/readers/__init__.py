"""Reads a job log, whatever its format."""

import os

from moorage.errors import BadInputError
from moorage.simulation.readers import source, swf
from moorage.simulation.trace import Trace
from moorage.units import printable


def read_trace(path: str | os.PathLike[str], *, max_bytes: int = source.MAX_BYTES) -> Trace:
    """`-` is standard input."""
    name = os.fspath(path)
    try:
        with source.open_text(name, max_bytes) as text:
            return swf.read(source.lines(text))
    except BadInputError as error:
        raise BadInputError(f"{printable(name)}: {error}") from None
