"""What the planner remembers across restarts: one versioned JSON file, replaced atomically."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from moorage.errors import MoorageError
from moorage.policies.cluster import Job
from moorage.protocol.cluster import Answer, Ask
from moorage.protocol.job import Reason
from moorage.protocol.questions import Event

log = logging.getLogger(__name__)

Stored = TypeVar("Stored")

VERSION = 1
_EVENTS_PER_JOB = 40
# The file is rewritten at each stage of a hand-over, so it must stay small.
_ENDED_JOBS_KEPT = 500

# What an attempt had saved when it was stopped. late: asked, and no answer by the cutoff.
Result = Literal["saved", "captured", "failed", "late", "killed"]
_RESULTS: dict[Answer | None, Result] = {
    "stopped": "saved",
    "declared": "saved",
    "captured": "captured",
    "failed": "failed",
}


class Victim(msgspec.Struct):
    restarts: int
    action: str


class Awaited(msgspec.Struct):
    """A job that is left to end by itself."""

    restarts: int
    # The end of its time limit as it was planned on, and when Slurm will have stopped it.
    ends_at: float
    stopped_by: float


class Handover(msgspec.Struct):
    job: str
    restarts: int
    nodes: tuple[str, ...]
    # Written before the stage's actions are taken.
    stage: Literal["reserving", "waiting", "saving", "evicting", "starting", "closing"]
    # When the urgent job must start, and when saving victims are cut off.
    deadline: float
    cutoff: float
    expires_at: float
    victims: dict[str, Victim] = {}
    # When its victims were evicted, its nodes last seen still clearing, and its plan last checked.
    evicted_at: float = 0
    busy_at: float = 0
    checked_at: float = 0
    awaited: dict[str, Awaited] = {}
    # When victims are chosen and told, if the awaited jobs have not ended before.
    notice_at: float = 0
    # Of the plan that chose its nodes.
    gap: float = 0


class Eviction(msgspec.Struct):
    """One attempt of a job that is marked, for preemption or for its time limit."""

    job: str
    restarts: int
    parts: dict[int, tuple[str, ...]]
    reason: Reason
    # As in "for urgent job 42".
    cause: str
    notice: int
    ask: Ask | None
    signal: str
    cancel: bool
    wait: bool
    asked_at: float
    deadline: float
    expires_at: float
    stage: Literal["marked", "evicting", "evicted"] = "marked"
    signalled: bool = False
    answer: Answer | None = None
    answered_at: float | None = None
    farewell: str = ""
    flush_behind: bool = False
    # Its measured time until durable, as it was marked.
    save_s: float | None = None
    captured_at: float | None = None
    # As `parts`: the nodes on which it is captured and not known to be durable.
    flushing: dict[int, tuple[str, ...]] = {}
    evicted_at: float = 0
    # The work that it lost as it was stopped, and would lose if its capture were not flushed.
    lost_node_s: float = 0
    unsaved_node_s: float = 0

    @property
    def result(self) -> Result:
        return _RESULTS.get(self.answer, "late") if self.ask or self.answer else "killed"

    @property
    def is_flushing(self) -> bool:
        return self.stage == "evicted" and bool(self.flushing)

    @property
    def awaits_answer(self) -> bool:
        """A job that has reported finishing is given the time to end by itself."""
        return self.ask is not None and self.answer in (None, "pending", "finished")

    @property
    def has_exited(self) -> bool:
        return self.ask != "library" and self.answer == "stopped"


class Release(msgspec.Struct):
    """A job that is to be let run again as soon as this attempt has been requeued."""

    restarts: int
    until: float
    # For its history, if that happens.
    note: str = ""


class History(msgspec.Struct):
    uid: int
    events: list[Event] = []
    evictions: int = 0
    continuations: int = 0
    misses: int = 0
    save_s: float | None = None
    capture_s: float | None = None
    # The attempt that was last told of its time limit, and the limit that it was told.
    warned: tuple[int, float] | None = None
    # For the next attempt's log, which Slurm may have emptied.
    note: str = ""
    # Of an urgent job: why it waits, and how many hand-overs ended without its starting.
    verdict: str = ""
    failed_handovers: int = 0
    # Slurm did not start it beside other jobs, so it is now given empty nodes.
    needs_empty_nodes: bool = False
    # The attempts whose deadline, and whose wait, were last counted in the metrics.
    judged: int | None = None
    timed: int | None = None


class State(msgspec.Struct):
    version: int = VERSION
    handovers: dict[str, Handover] = {}
    evictions: dict[str, Eviction] = {}
    releases: dict[str, Release] = {}
    jobs: dict[str, History] = {}


class _Versioned(msgspec.Struct):
    version: int


class Journal:
    """`state` belongs to the control loop; other threads read what was last saved."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "planner.json"
        self.state = read_versioned(self._path, State, VERSION)
        self.fault: str | None = None
        self._saved = b""
        self.save()

    def history(self, job: Job) -> History:
        return self.state.jobs.setdefault(job.id, History(job.uid))

    def owner(self, job: str) -> int | None:
        history = self.state.jobs.get(job)
        return history.uid if history else None

    def record(self, job: str, text: str) -> None:
        """Add to what `moorage why` says of a job that has a history."""
        history = self.state.jobs.get(job)
        if history and history.events and history.events[-1].text == text:
            return
        log.info("job %s: %s", job, text)
        if history:
            history.events = [*history.events, Event(time.time(), job, text)][-_EVENTS_PER_JOB:]

    def forget_old_jobs(self, queued: Mapping[str, Job]) -> None:
        ended = [job for job in self.state.jobs if job not in queued]
        for job in ended[:-_ENDED_JOBS_KEPT]:
            del self.state.jobs[job]

    def saved_state(self) -> State:
        return msgspec.json.decode(self._saved, type=State)

    def save(self) -> None:
        encoded = msgspec.json.encode(self.state)
        if encoded == self._saved and self.fault is None:
            return
        self._saved = encoded
        try:
            write_whole(self._path, encoded)
        except OSError as error:
            # All that a hand-over puts into Slurm expires, so it is safe to go on without a file.
            fault = f"cannot write {self._path}: {error.strerror}; a restart would lose history"
            if fault != self.fault:
                log.error("%s", fault)
            self.fault = fault
        else:
            self.fault = None


def read_versioned(path: Path, kind: type[Stored], newest: int) -> Stored:
    try:
        raw = path.read_bytes()
        version = msgspec.json.decode(raw, type=_Versioned).version
        if version > newest:
            raise MoorageError(
                f"{path}: format {version} is from a newer Moorage; upgrade this one"
            )
        return msgspec.json.decode(raw, type=kind)
    except FileNotFoundError:
        return kind()
    except OSError as error:
        raise MoorageError(f"{path}: {error.strerror}") from None
    except (msgspec.MsgspecError, UnicodeError) as error:
        kept = path.replace(path.with_suffix(".damaged"))
        log.error("%s is damaged (%s); kept as %s, starting afresh", path, error, kept.name)
        return kind()


def write_whole(path: Path, encoded: bytes) -> None:
    draft = path.with_suffix(".new")
    with open(draft, "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(encoded)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
