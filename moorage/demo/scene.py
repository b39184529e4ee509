"""What there is to see of one run: its jobs, the plan, and what has happened so far."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from moorage.demo.queue import Entry
from moorage.demo.workload import URGENT
from moorage.protocol.questions import Quote


@dataclass(frozen=True, order=True)
class Moment:
    time: float
    job: str
    text: str
    in_handover: bool = False


@dataclass
class Scene:
    title: str
    began_at: float = field(default_factory=time.time)
    nodes: tuple[str, ...] = ()
    entries: Mapping[str, Entry] = field(default_factory=dict)
    # What the urgent job would cost; once it has come, what it would have cost just before.
    quote: Quote | None = None
    moments: set[Moment] = field(default_factory=set)

    @property
    def urgent_at(self) -> float | None:
        urgent = self.entries.get(URGENT.name)
        return urgent.submitted_at if urgent else None

    def add(self, moment: Moment) -> None:
        self.moments.add(moment)

    def read_logs(self) -> None:
        """Add what the jobs say of themselves."""
        for name, entry in self.entries.items():
            log, is_urgent = entry.log, entry.task == URGENT
            for number, attempt in enumerate(log.attempts):
                if number == 0:
                    text = "runs its first instruction"
                    self.add(Moment(attempt.started_at, name, text, in_handover=is_urgent))
                elif attempt.began_at is not None:
                    text = f"runs again, from step {attempt.first_step}"
                    self.add(Moment(attempt.began_at, name, text))
            if log.result:
                self.add(Moment(log.written_at, name, "is done"))
