"""A job with a share of one of this node's GPUs, and its connections to the daemon."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from moorage.daemons.node.folder import Attempt
from moorage.daemons.node.gpus.records import Step, Use
from moorage.policies.cluster import Share
from moorage.policies.gpus.limits import Offence
from moorage.protocol.cluster import Enforcement
from moorage.protocol.gpu import Recall, Want

# A job decides how much there is to say of it, so both are bounded.
_MAX_LINES = 20
_MAX_STEPS = 4096


@dataclass(eq=False)
class Leaser:
    """A process that puts its steps in `with moorage.gpu.lease()`."""

    pid: int
    send: Callable[[msgspec.Struct], None]
    want: Want | None = None
    # When it began to wait, or to hold.
    since: float = 0
    holds: bool = False
    # What it says that it held under the last daemon, until the next reading.
    held_bytes: int = 0
    recall: Recall | None = None
    answered_at: float = 0
    # It hung, lost its lease, and has not been heard from since.
    lapsed: bool = False
    # It has released, and its use at rest has not been read yet.
    has_released: bool = False
    left_at: float | None = None
    step_s: float = 0
    # As it last asked for.
    extra_bytes: int | None = 0
    budget_s: float | None = None
    heard_at: float = 0
    steps: deque[tuple[int, float, float]] = field(default_factory=lambda: deque(maxlen=_MAX_STEPS))


@dataclass
class Lease:
    """A job's, for as long as any of its processes holds it."""

    rest_bytes: int
    ceiling_bytes: int
    since: float
    # Whether it is for steps of unknown size.
    measures: bool = False
    recalled_at: float | None = None
    blocking_since: float | None = None
    # By pid, the count of steps at which each was let in after the recall.
    late: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class Tenant:
    node: str
    attempt: Attempt
    steps: list[Step]
    share: Share
    use: Use
    # Slurm's number, until NVML shows where its processes are.
    gpu: int
    # By pid, on all GPUs together.
    used: dict[int, int] = field(default_factory=dict)
    leasers: list[Leaser] = field(default_factory=list)
    lease: Lease | None = None
    is_stuck: bool = False
    offence: Offence | None = None
    warned_at: float | None = None
    # The mode under which those two arose.
    judged_by: str = ""
    enforcement: Enforcement = "none"
    # What the driver was last told. It is not asked again once it has refused.
    driver_bytes: int | None = None
    driver_refused: bool = False
    is_ending: bool = False
    # It has been asked to save, for which it must reach its next step.
    is_marked: bool = False
    is_leaving: bool = False
    # By step, for its log.
    logs: dict[int, Callable[[str], None]] = field(default_factory=dict)
    unsaid: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_LINES))
    _said: set[str] = field(default_factory=set)

    @property
    def job(self) -> int:
        return self.attempt[0]

    @property
    def used_bytes(self) -> int:
        return sum(self.used.values())

    @property
    def limit_bytes(self) -> int:
        return max(self.share.size_bytes, self.lease.ceiling_bytes if self.lease else 0)

    @property
    def extra_bytes(self) -> int | None:
        """What its processes' steps add together. None while one's is being measured."""
        extras = [leaser.extra_bytes for leaser in self.leasers]
        return None if None in extras else sum(filter(None, extras))

    @property
    def needs_bytes(self) -> int:
        """Beyond its share, for a step."""
        extra = self.extra_bytes
        return max(0, self.use.rest_bytes + extra - self.share.size_bytes) if extra else 0

    def say(self, text: str, once: str | None = None) -> None:
        """In the job's log. With `once`, only if nothing has been said under that name."""
        if once not in self._said:
            self._said |= {once} if once else set()
            self.unsaid.append(text)
            self.flush()

    def flush(self) -> None:
        # The batch step has the largest id, and a step's own output may be thrown away.
        batch = [step.id for step in self.steps if step.is_batch]
        log = self.logs.get(batch[0] if batch else max(self.logs, default=0))
        while log and self.unsaid:
            log(self.unsaid.popleft())
