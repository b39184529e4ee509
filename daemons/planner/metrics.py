"""The planner's counters and histograms. Their names are public: docs/monitoring.md lists them.

Every label takes its values from a list in the source, and each series starts at zero, since
Prometheus sees no increase in a series that first appears as 1.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

import prometheus_client as prometheus

from moorage.config import Mode
from moorage.daemons.planner.state import Result
from moorage.slurm.commands import SlurmError

# Else each series has a twin that says when it was made.
prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = prometheus.CollectorRegistry()
prometheus.ProcessCollector(registry=REGISTRY)

_REASONS = ("preemption", "time-limit")
_KINDS = ("read", "change")
_CALL_S = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)


def _counter(name: str, text: str, **labels: tuple[str, ...]) -> prometheus.Counter:
    counter = prometheus.Counter(name, text, list(labels), registry=REGISTRY)
    for values in itertools.product(*labels.values()) if labels else ():
        counter.labels(*values)
    return counter


DEADLINES = _counter(
    "moorage_deadlines_total",
    "Urgent jobs that started by their deadline, or were still waiting at it.",
    outcome=("met", "missed"),
    mode=get_args(Mode),
)
URGENT_WAIT = prometheus.Histogram(
    "moorage_urgent_wait_seconds",
    "From an urgent job's becoming eligible to its start.",
    buckets=(1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600),
    registry=REGISTRY,
)
EVICTIONS = _counter(
    "moorage_evictions_total",
    "Attempts that were stopped, by what they had saved.",
    reason=_REASONS,
    result=get_args(Result),
)
WORK_LOST = _counter(
    "moorage_work_lost_node_seconds_total", "Work that stopped attempts lost.", reason=_REASONS
)
FLUSHES = _counter(
    "moorage_flushes_total",
    "Flushes behind a hand-over, by how the wait for them ended.",
    outcome=("durable", "failed", "unknown"),
)
SLURM_ERRORS = _counter("moorage_slurm_errors_total", "Calls to Slurm that failed.", kind=_KINDS)
SLURM_CALLS = prometheus.Histogram(
    "moorage_slurm_call_seconds", "Calls to Slurm.", ["kind"], buckets=_CALL_S, registry=REGISTRY
)
for _kind in _KINDS:
    SLURM_CALLS.labels(_kind)
STEPS = prometheus.Histogram(
    "moorage_step_seconds", "Turns of the planner's loop.", buckets=_CALL_S, registry=REGISTRY
)
LAST_STEP = prometheus.Gauge(
    "moorage_last_step_timestamp_seconds",
    "When the planner last finished a turn of its loop.",
    registry=REGISTRY,
)
FAULTS = _counter("moorage_faults_total", "Bugs of the planner's own, each logged with its trace.")

Slurm = TypeVar("Slurm")


class _Timed:
    def __init__(self, inner: object, kind: str) -> None:
        self._inner, self._kind = inner, kind

    def __getattr__(self, name: str) -> object:
        try:
            member = getattr(self._inner, name)
        except SlurmError:
            SLURM_ERRORS.labels(self._kind).inc()
            raise
        return functools.partial(self._call, member) if callable(member) else member

    def _call(self, method: Callable[..., object], /, *args: Any, **options: Any) -> object:
        started = time.monotonic()
        try:
            return method(*args, **options)
        except SlurmError:
            SLURM_ERRORS.labels(self._kind).inc()
            raise
        finally:
            SLURM_CALLS.labels(self._kind).observe(time.monotonic() - started)


def timed(slurm: Slurm, kind: str) -> Slurm:
    """The same object, with each call of its methods measured."""
    return cast(Slurm, _Timed(slurm, kind))
