"""What the node daemon and its placer say to each other, as lines of JSON."""

import msgspec

from moorage.policies.tiers import Class, Tiers
from moorage.protocol.cluster import TierReport


class Step(msgspec.Struct, frozen=True):
    """The plugin writes the first three."""

    uid: int
    stepd: int
    kind: Class
    job: int = 0


class Holder(msgspec.Struct, frozen=True):
    """A process that keeps a job's input or image in memory."""

    pid: int
    uid: int
    kind: Class
    job: int


class Orders(msgspec.Struct, frozen=True):
    tiers: Tiers
    enforce: bool
    headroom: float
    bytes_per_s: int
    cpu: float
    heat: str
    # Tells this daemon's DAMON context from any other.
    mark: int
    steps: tuple[Step, ...]
    holders: tuple[Holder, ...]


class Moved(msgspec.Struct, frozen=True):
    job: int
    reason: str
    target: int
    size_bytes: int


class Findings(msgspec.Struct, frozen=True):
    """The migrations are those since the last findings."""

    jobs: tuple[TierReport, ...]
    moved: tuple[Moved, ...]
    heat: str
    fault: str
