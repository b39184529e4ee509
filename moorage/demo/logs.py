"""Reads a job's own log, and counts the work that it did twice.

Each line is a Unix time and one of: `start` (the script's first instruction), `ready`,
`begin STEP` (where this attempt's loop begins), `step STEP` (that step is done), `result VALUE`.
"""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Attempt:
    started_at: float
    ready: bool = False
    began_at: float | None = None
    first_step: int = 0
    # Each step that it did, and the seconds since the line before.
    steps: list[tuple[int, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Log:
    attempts: tuple[Attempt, ...] = ()
    result: str | None = None
    written_at: float = 0

    @property
    def progress(self) -> int:
        """How many steps the job has behind it; this falls when an attempt goes back."""
        for attempt in reversed(self.attempts):
            if attempt.began_at is not None:
                return attempt.steps[-1][0] + 1 if attempt.steps else attempt.first_step
        return 0

    def repeats_s(self) -> list[float]:
        """How long each step took that was thrown away, and later done again."""
        latest: dict[int, float] = {}
        thrown_away = []
        for attempt in self.attempts:
            for step, seconds in attempt.steps:
                if step in latest:
                    thrown_away.append(latest[step])
                latest[step] = seconds
        return thrown_away


def read(path: Path) -> Log:
    try:
        return parse(path.read_text())
    except FileNotFoundError:
        return Log()


def parse(text: str) -> Log:
    attempts: list[Attempt] = []
    result, before = None, 0.0
    # What follows the last newline is still being written.
    for line in text.split("\n")[:-1]:
        stamp, *words = line.split()
        now = float(stamp)
        match words:
            case ["start"]:
                attempts.append(Attempt(now))
            case ["ready"]:
                attempts[-1].ready = True
            case ["begin", step]:
                attempts[-1].began_at, attempts[-1].first_step = now, int(step)
            case ["step", step]:
                attempts[-1].steps.append((int(step), now - before))
            case ["result", value]:
                result = value
        before = now
    return Log(tuple(attempts), result, before)
