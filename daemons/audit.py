"""One line of JSON on standard output for each action. docs/monitoring.md lists them.

A line is written before the call returns, so a daemon that is killed has left its last action
behind. Nothing here raises: a line that cannot be written is counted, and the action goes on.
"""

import json
import math
import os
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

VERSION = 1

PlannerAction = Literal[
    "start",
    "reload",
    "switch",
    "reserve",
    "renew",
    "move",
    "unreserve",
    "attach",
    "detach",
    "raise-switches",
    "mark",
    "unmark",
    "signal",
    "tell",
    "requeue",
    "cancel",
    "hold",
    "release",
    "rehearse",
    "pace-flusher",
    "place",
    "defer",
]
NodeAction = Literal[
    "start",
    "reload",
    "switch",
    "mark",
    "unmark",
    "rehearse",
    "start-flusher",
    "pace-flusher",
    "kill-flusher",
    "reap-flusher",
    "stage-image",
    "evict-image",
    "allocate",
    "migrate",
    "set-weights",
    "hold-input",
    "free-input",
    "limit-share",
    "warn-tenant",
    "end-tenant",
    "revoke-lease",
    "take-turns",
    "share-path",
    "revoke-turn",
]
Action = PlannerAction | NodeAction
# observed: what `enforce` would have done. refused: against the site's rules or bounds.
Outcome = Literal["done", "failed", "refused", "observed"]
Fact = str | float | bool | None

_FOLD_S = 300
_MAX_FOLDS = 4096
_MAX_TEXT = 2000


@dataclass
class _Fold:
    until: float
    latest: dict[str, Fact]
    repeats: int = 0


class Trail:
    def __init__(self) -> None:
        self._author: dict[str, Fact] = {}
        self._lock = threading.Lock()
        self._counts: Counter[tuple[str, str]] = Counter()
        # In the order in which they run out.
        self._folds: dict[tuple[Fact, ...], _Fold] = {}
        self._torn = False
        self._lost = 0
        self.fault: str | None = None

    def sign(self, daemon: str, host: str) -> None:
        self._author = {"daemon": daemon, "host": host}

    def record(
        self,
        action: Action,
        why: str,
        *,
        outcome: Outcome = "done",
        fold: bool = False,
        **facts: Fact,
    ) -> None:
        """Facts that are None are left out.

        With `fold`, what repeats for the same job and reason within five minutes becomes one more
        line, with a count. That is for renewals, retries, and whatever a user can cause at will.
        In that line, `moved_bytes` is the sum over the repeats.
        """
        line: dict[str, Fact] = {"action": action, "outcome": outcome, "why": why, **facts}
        key = (action, outcome, why, *map(facts.get, ("job", "restarts", "error", "to_node")))
        with self._lock:
            self._counts[action, outcome] += 1
            self._unfold()
            if fold and (standing := self._folds.get(key)):
                sizes = (each.get("moved_bytes") for each in (line, standing.latest))
                if standing.repeats and (size := sum(s for s in sizes if isinstance(s, int))):
                    line["moved_bytes"] = size
                standing.latest, standing.repeats = line, standing.repeats + 1
                return
            if fold:
                self._folds[key] = _Fold(time.monotonic() + _FOLD_S, line)
            self._write(line)

    def tend(self) -> None:
        """Write the counts that are due."""
        with self._lock:
            self._unfold()

    def counts(self) -> dict[tuple[str, str], int]:
        """By action and outcome, since the daemon started; folded ones count singly."""
        with self._lock:
            return dict(self._counts)

    def _unfold(self) -> None:
        while self._folds:
            key, oldest = next(iter(self._folds.items()))
            if oldest.until > time.monotonic() and len(self._folds) <= _MAX_FOLDS:
                return
            del self._folds[key]
            if oldest.repeats:
                self._write({**oldest.latest, "repeats": oldest.repeats})

    def _write(self, line: dict[str, Fact]) -> None:
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        whole = {"audit": VERSION, "time": stamp, **self._author, **line}
        whole["lines_lost"] = self._lost or None
        # In ASCII, so that no text can end the line or steer a terminal.
        text = json.dumps({k: _plain(v) for k, v in whole.items() if v is not None}, default=str)
        rest = ("\n" * self._torn + text + "\n").encode()
        try:
            if sys.__stdout__ is None:
                raise OSError(0, "standard output is closed")
            while rest:
                rest = rest[os.write(sys.__stdout__.fileno(), rest) :]
                self._torn = bool(rest)
        except OSError as error:
            self._lost += 1
            self.fault = f"audit lines cannot be written: {error.strerror}"
        else:
            self._lost, self.fault = 0, None


def _plain(value: Fact) -> Fact:
    if isinstance(value, float):
        return round(value, 3) if math.isfinite(value) else None
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        return value[:_MAX_TEXT] + "..."
    return value


trail = Trail()
record = trail.record
