"""Logs refused callers, at a rate that lets none of them fill the disk."""

import logging
import time

from moorage.units import printable

log = logging.getLogger(__name__)

_LINES_PER_MINUTE = 30


class RefusalLog:
    def __init__(self) -> None:
        self._minute = 0
        self._count = 0

    def add(self, who: str, error: Exception) -> None:
        minute = int(time.monotonic() // 60)
        if minute != self._minute:
            self._minute, self._count = minute, 0
        self._count += 1
        if self._count <= _LINES_PER_MINUTE:
            log.warning("refused %s: %s", who, printable(str(error) or type(error).__name__))
        if self._count == _LINES_PER_MINUTE:
            log.warning("no more refusals are logged this minute")
