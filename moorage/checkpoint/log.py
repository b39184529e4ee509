"""Lines for the job's log."""

import contextlib
import sys


def say(text: str) -> None:
    """Straight to stderr: a warnings filter or a logging set-up must not hide these."""
    line = text if text.startswith("moorage: ") else f"moorage: {text}"
    # The log may be on the disk that is full.
    with contextlib.suppress(OSError, ValueError):
        print(line + "\n", end="", file=sys.stderr, flush=True)
