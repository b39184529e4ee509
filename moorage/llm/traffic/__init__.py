"""Requests' lengths and times, from a trace or a preset."""

from moorage.errors import BadInputError
from moorage.llm.traffic import files, presets
from moorage.llm.traffic.presets import PRESETS
from moorage.llm.traffic.requests import Traffic

__all__ = ["PRESETS", "Traffic", "load"]


def load(source: str, *, count: int | None = None, seed: int = 0) -> Traffic:
    """`source` is a preset's name or a file, with `-` for standard input.

    `count` draws so many of a preset, or takes so many of a trace's first to arrive.
    """
    if count is not None and count < 1:
        raise BadInputError(f"{count} requests are too few; give 1 or more")
    if source in PRESETS:
        return presets.draw(source, count, seed)
    return files.read(source).first(count)
