"""A job log in columns, whatever format it came in."""

import math
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from moorage.units import format_count, format_time, printable

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

LABELS = ("user", "account", "partition", "qos", "name")
UNKNOWN = math.nan
UNREADABLE = "unreadable value"
RUNAWAY = "runaway job"
# The reasons for skipping that may have cost a job.
DAMAGE = (
    UNREADABLE,
    "wrong number of fields",
    "impossibly large",
    "no size",
    "no submit time",
    RUNAWAY,
)

# Past these a value is a sentinel or a slip, and one such job would swamp every figure.
MOST_SIZE = 100_000_000
MOST_SECONDS = 20 * 365 * 86400
LATEST = 7_258_118_400  # the year 2200
# A moment below this, in 1985, counts from the log's start and is no date.
EPOCH_ABOVE = 500_000_000
# A job that has not ended this long after its limit is one whose end Slurm's database missed.
_RUNAWAY_S = 86400


def format_span(seconds: float) -> str:
    return f"{seconds / 86400:,.0f} days" if seconds >= 3 * 86400 else format_time(seconds)


@dataclass(frozen=True)
class Trace:
    """Jobs in order of submission. Times are in seconds, and NaN where the log has none."""

    format: str
    ids: Sequence[str]
    submit: Floats
    wait_s: Floats
    run_s: Floats
    limit_s: Floats
    size: Ints
    # Only those of LABELS that the log has.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skipped: Mapping[str, int] = field(default_factory=dict)
    # Where each reason for skipping was first met.
    first_skipped: Mapping[str, str] = field(default_factory=dict)
    # What `size` counts: "node" or "processor".
    unit: str = "node"
    # The machine's size in that unit, and how many make a node, where the log tells.
    capacity: int | None = None
    per_node: float | None = None
    # How the log was understood, where that took a choice.
    notes: Sequence[str] = ()
    # Without any moment in the log, all jobs are submitted at 0, and it cannot be replayed.
    timed: bool = True
    # The places of the jobs that had not ended.
    running: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def start(self) -> Floats:
        """As recorded; a job without a wait is taken to have started at once."""
        return self.submit + np.nan_to_num(self.wait_s)

    @property
    def node_seconds(self) -> int:
        return round(math.fsum(self.run_s * self.size))

    def without_runaways(self) -> "Trace":
        """Such a job can be years old, and to kill it would outweigh every real loss."""
        lost = [at for at in self.running if self.run_s[at] > self.limit_s[at] + _RUNAWAY_S]
        if not lost:
            return self
        kept = np.delete(np.arange(len(self)), lost)
        rows = kept.tolist()
        return replace(
            self,
            ids=[self.ids[row] for row in rows],
            submit=self.submit[kept],
            wait_s=self.wait_s[kept],
            run_s=self.run_s[kept],
            limit_s=self.limit_s[kept],
            size=self.size[kept],
            labels={name: [texts[row] for row in rows] for name, texts in self.labels.items()},
            skipped={**self.skipped, RUNAWAY: len(lost)},
            first_skipped={
                **self.first_skipped,
                RUNAWAY: f"job {printable(self.ids[lost[0]], 40)}",
            },
            running=np.flatnonzero(np.isin(kept, self.running)).tolist(),
        )

    def remarks(self) -> list[str]:
        """The notes, and what is doubtful about the jobs."""
        said = list(self.notes)
        if self.running:
            count = format_count(len(self.running), "job")
            said.append(f"{count} had not ended; the run time so far is used.")
        far_past = int((self.run_s > 2 * self.limit_s + 600).sum())
        if far_past and 10 * far_past >= len(self):
            said.append(
                f"{format_count(far_past, 'job')} ran for over twice their limit. If the limits "
                "have another unit, put it in their column's name, as in limit_h."
            )
        return said

    def period(self) -> str:
        """From the first submission to the last."""
        first, last = self.submit[0], self.submit[-1]
        length = format_span(last - first)
        if first < EPOCH_ABOVE:
            return f"over {length}"
        days = (time.strftime("%Y-%m-%d", time.gmtime(moment)) for moment in (first, last))
        return f"{' to '.join(days)} ({length})"

    def peak(self) -> int:
        """The most that was in use at once, by the recorded starts."""
        moments = np.concatenate([self.start + self.run_s, self.start])
        changes = np.concatenate([-self.size, self.size])
        return int(changes[moments.argsort(kind="stable")].cumsum().max(initial=0))


class Collector:
    """Gathers a reader's jobs, and counts the rows that are not jobs."""

    def __init__(self, labels: Sequence[str] = (), place: str = "line") -> None:
        self.skipped: Counter[str] = Counter()
        self.first_skipped: dict[str, str] = {}
        self.notes: list[str] = []
        self._place = place
        self._names = labels
        self._ids: list[str] = []
        self._numbers = array("d")
        self._labels: list[tuple[str, ...]] = []
        self._known: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._running: list[int] = []
        # Node-seconds, by the CPUs that their jobs had on a node.
        self._work: defaultdict[float, float] = defaultdict(float)

    def __len__(self) -> int:
        return len(self._ids)

    def skip(self, reason: str, at: int, detail: str = "") -> None:
        self.skipped[reason] += 1
        if reason not in self.first_skipped:
            self.first_skipped[reason] = f"{self._place} {at:,}" + (f": {detail}" if detail else "")

    def add(
        self,
        at: int,
        job: str,
        submit: float,
        wait_s: float,
        run_s: float,
        limit_s: float,
        size: float,
        labels: tuple[str, ...] = (),
        running: bool = False,
        cpus: float = UNKNOWN,
    ) -> None:
        """`cpus` is for a job whose size is in nodes."""
        if not run_s > 0:
            self.skip("no run time", at)
        elif not size > 0:
            self.skip("no size", at)
        elif not submit >= 0:
            self.skip("no submit time", at)
        elif size > MOST_SIZE or run_s > MOST_SECONDS or submit > LATEST or wait_s > MOST_SECONDS:
            self.skip("impossibly large", at)
        else:
            wait_s = wait_s if wait_s >= 0 else UNKNOWN
            limit_s = limit_s if 0 < limit_s <= MOST_SECONDS else UNKNOWN
            if running:
                self._running.append(len(self._ids))
            if 0 < cpus <= MOST_SIZE:
                self._work[-(-cpus // size)] += size * run_s
            self._ids.append(job)
            self._numbers.extend((submit, wait_s, run_s, limit_s, math.ceil(size)))
            self._labels.append(self._known.setdefault(labels, labels))

    def trace(
        self,
        format: str,
        unit: str = "node",
        capacity: int | None = None,
        per_node: float | None = None,
        merge_repeats: bool = False,
    ) -> Trace:
        """A repeat has an earlier row's id, submit time and start, as where two exports overlap."""
        columns = np.frombuffer(self._numbers, dtype=np.float64).reshape(-1, 5).T
        # By the jobs' own values, so that the order of the file's rows changes nothing.
        by_id = np.array(sorted(range(len(self)), key=self._ids.__getitem__), dtype=np.int64)
        by_id = self._without_undated(by_id, columns[0])
        if merge_repeats:
            by_id = self._without_repeats(by_id, columns)
        order = by_id[np.lexsort(columns[::-1, by_id])]
        submit, wait_s, run_s, limit_s, size = (column[order] for column in columns)
        rows = order.tolist()
        labels = {
            name: [self._labels[row][index] for row in rows]
            for index, name in enumerate(self._names)
            if any(known[index] for known in self._known)
        }
        return Trace(
            format=format,
            ids=[self._ids[row] or str(place) for place, row in enumerate(rows, 1)],
            submit=submit,
            wait_s=wait_s,
            run_s=run_s,
            limit_s=limit_s,
            size=size.astype(np.int64),
            labels=labels,
            skipped=dict(self.skipped.most_common()),
            first_skipped=self.first_skipped,
            unit=unit,
            capacity=capacity,
            per_node=per_node,
            notes=(*self.notes, *self._on_sharing()),
            running=np.flatnonzero(np.isin(order, self._running)).tolist(),
        )

    def _on_sharing(self) -> list[str]:
        most = max(self._work, default=0)
        narrow = sum(work for cpus, work in self._work.items() if cpus < most / 2)
        if not narrow or (share := narrow / sum(self._work.values())) < 0.1:
            return []
        return [
            f"Each job counts as whole nodes, but {share:.0%} of the node-hours are of jobs with "
            f"under half of {most:,.0f} CPUs a node. If jobs share nodes, that is too much: "
            "give --cpus-per-node."
        ]

    def _without_undated(self, by_id: Ints, submit: Floats) -> Ints:
        """Among dates, the first day of 1970 stands for none."""
        undated = submit[by_id] < 86400
        if not undated.any() or np.median(submit) < EPOCH_ABOVE:
            return by_id
        self.skipped["no submit time"] += int(undated.sum())
        first = printable(self._ids[by_id[undated][0]], 40)
        self.first_skipped.setdefault("no submit time", f"job {first}" if first else "1970")
        return by_id[~undated]

    def _without_repeats(self, by_id: Ints, columns: Floats) -> Ints:
        """Keeps the longest run, since the earlier export may have caught the job running."""
        ids = [self._ids[row] for row in by_id.tolist()]
        # An id that is missing, or that sacct cut short, tells no two jobs apart.
        new = [not job or job[-1] == "+" or job != last for last, job in pairwise(["", *ids])]
        submit, wait_s, run_s, _, size = columns[:, by_id]
        keys = np.array([size, np.nan_to_num(wait_s), submit, np.cumsum(new)])
        order = np.lexsort((-run_s, *keys))
        repeats = order[1:][(np.diff(keys[:, order]) == 0).all(axis=0)]
        if len(repeats):
            self.skipped["repeated job"] = len(repeats)
            self.first_skipped["repeated job"] = f"job {printable(ids[repeats[0]], 40)}"
        return np.delete(by_id, repeats)
