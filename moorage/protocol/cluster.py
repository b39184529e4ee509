"""What the planner and the node daemons say to each other.

Reports and orders each carry a whole state, never a change, so either end can restart at any
moment. Their times are on the sender's clock, and `sent_at` lets the receiver convert them.
"""

import asyncio
from typing import Annotated, Literal

import msgspec

from moorage.config import Config, uid_of
from moorage.policies.gpus.turns import Verdict
from moorage.policies.tiers import Class
from moorage.protocol.job import Reason, Refused, Seconds, Welcome
from moorage.protocol.link import HANDSHAKE_S, MAX_HELLO_BYTES, Link
from moorage.protocol.munge import Munge
from moorage.protocol.packets import ProtocolError

VERSION = 1

# A flusher is outside Slurm's control, so its life after the job is bounded.
OUTLIVE_JOB_S = 900

# How a job is asked to save.
Ask = Literal["library", "signal", "command"]
# pending: asked, no answer yet. stopped: saved, and doing no more work. declared: the program
# says that it has saved, and may be working on. failed: it ended unsaved. finished: its work is
# done, and it will end by itself. captured: doing no more work, not yet durable, and its flusher
# may go on behind the hand-over.
Answer = Literal["pending", "stopped", "declared", "failed", "finished", "captured"]
# What has become of a job's flusher. written: this node's share is on disk. unknown: it is gone,
# and was not this daemon's child.
Flush = Literal["flushing", "written", "failed", "unknown"]

JobId = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,10}(_[0-9]{1,10})?\Z")]


class Hello(msgspec.Struct, tag="hello", frozen=True):
    version: int
    # None for a person's command.
    node: str | None = None


class Timing(msgspec.Struct, frozen=True):
    """Of a rehearsal, from its notice. Both times are None until the save is durable."""

    notice: int
    captured_s: Seconds | None = None
    durable_s: Seconds | None = None
    # A Checkpointer left without an answer.
    broke_off: bool = False


class JobReport(msgspec.Struct, frozen=True):
    """One attempt of one job on one node."""

    raw_id: int
    restarts: int
    ask: Ask | None = None
    signal: str = ""
    durable_at: Seconds | None = None
    save_s: Seconds | None = None
    notice: int | None = None
    # None where nothing on this node was asked.
    answer: Answer | None = None
    capture_s: Seconds | None = None
    may_flush_behind: bool = False
    # Only under a mark that lets it flush behind.
    flush: Flush | None = None
    timing: Timing | None = None


class Migrations(msgspec.Struct, frozen=True, omit_defaults=True):
    """In bytes, but for the batches and their time."""

    promoted: int = 0
    demoted: int = 0
    # What could not be moved, by the cause.
    pinned: int = 0
    shared: int = 0
    no_room: int = 0
    batches: int = 0
    seconds: float = 0

    def __add__(self, other: "Migrations") -> "Migrations":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Migrations(*map(sum, pairs))

    @property
    def failed(self) -> int:
        return self.pinned + self.shared + self.no_room


class TierReport(msgspec.Struct, frozen=True):
    """The steps of one job that have one class, on one node."""

    raw_id: int
    kind: Class
    # The fastest first.
    tier_bytes: tuple[int, ...]
    # On NUMA nodes that are in no tier.
    other_bytes: int = 0
    swapped_bytes: int = 0
    migrations: Migrations = Migrations()


# The strongest that holds a job to its share. none: the site only observes, or NVML fails.
Enforcement = Literal["driver", "mps", "allocator", "watch", "none"]
# waiting: for a lease. stuck: for one that cannot fit until a neighbour ends. paused: it is another
# job's turn. over: beyond its limit. ending: for that. leaving: its exit is held, so that the
# planner can choose who follows it.
TenantState = Literal["running", "waiting", "stuck", "paused", "over", "ending", "leaving"]


class TenantReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job with a share of a GPU."""

    raw_id: int
    restarts: int
    share_bytes: int
    enforcement: Enforcement
    infers: bool = False
    state: TenantState = "running"
    used_bytes: int = 0
    peak_bytes: int = 0
    # Beyond its share: what it holds now, and what a step of it takes.
    leased_bytes: int = 0
    needs_bytes: int = 0
    steps_per_s: float | None = None
    latency_s: float | None = None
    budget_s: float | None = None
    # Beside one other job, by that one's raw id, as a share of its speed alone.
    speeds: tuple[tuple[int, float], ...] = ()


class GpuReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """A GPU that has tenants."""

    index: int
    tenants: tuple[TenantReport, ...]
    name: str = ""
    total_bytes: int = 0
    # Of processes that belong to no tenant.
    other_bytes: int = 0
    verdict: Verdict = "alone"
    summed_speed: float | None = None


class Vitals(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of the node daemon itself, for `moorage status` and the metrics."""

    started_at: float
    # By its own file, whatever the planner says.
    enabled: bool = True
    config_fault: str = ""
    needs_restart: tuple[str, ...] = ()
    audit_fault: str = ""
    # The bound on each flusher's pool, in bytes.
    pools: tuple[int, ...] = ()
    pools_behind: tuple[int, ...] = ()
    # An action, an outcome, and how many there have been since it started.
    actions: tuple[tuple[str, str, int], ...] = ()
    tier_fault: str = ""
    gpu_fault: str = ""


class Report(msgspec.Struct, tag="report", frozen=True):
    sent_at: float
    # The serial of the last orders that were carried out.
    obeyed: int
    jobs: tuple[JobReport, ...]
    vitals: Vitals | None = None
    tiers: tuple[TierReport, ...] = ()
    gpus: tuple[GpuReport, ...] = ()


class Mark(msgspec.Struct, frozen=True):
    """This attempt of this job is a victim, is near its time limit, or is to rehearse."""

    job: JobId
    raw_id: int
    restarts: int
    notice: int
    reason: Reason
    # None for a victim that is not asked to save.
    ask: Ask | None
    signal: str
    deadline: float
    expires_at: float
    wait: bool
    # What the exit guard does when its wait runs out.
    fallback: Literal["requeue", "cancel"]
    text: str
    # Whether the job has reported finishing, on any node.
    finished: bool = False
    farewell: str = ""
    evicted: bool = False
    # Whether it may be evicted once captured. The mark then stands for as long as it is held.
    flush_behind: bool = False


class ImageOrder(msgspec.Struct, frozen=True):
    """An urgent job that is coming to this node will run in this image."""

    job: JobId
    uid: int
    path: str


class Orders(msgspec.Struct, tag="orders", frozen=True):
    """Any mark that is not listed is withdrawn."""

    sent_at: float
    serial: int
    marks: tuple[Mark, ...]
    # False while the off switch is thrown.
    enabled: bool = True
    images: tuple[ImageOrder, ...] = ()
    # The raw ids of the leaving tenants whose exits need be held no longer.
    let_go: tuple[int, ...] = ()


HELLO = msgspec.json.Decoder(Hello)
REPORT = msgspec.json.Decoder(Report)
ORDERS = msgspec.json.Decoder(Orders)
_ADMISSION: msgspec.json.Decoder[Welcome | Refused] = msgspec.json.Decoder(Welcome | Refused)


async def dial(config: Config, node: str | None) -> Link:
    """A link whose other end has proved to be SlurmUser."""
    munge, planner_uid = Munge(config.cluster.munge_socket), uid_of(config.cluster.slurm_user)
    async with asyncio.timeout(HANDSHAKE_S):
        link = Link(*await asyncio.open_connection(config.planner.host, config.planner.port), munge)
        try:
            await link.greet()
            await link.send(Hello(VERSION, node))
            admission = await link.receive(_ADMISSION, MAX_HELLO_BYTES)
            if link.uid != planner_uid:
                raise ProtocolError(f"the planner runs as uid {link.uid}, not as SlurmUser")
            if isinstance(admission, Refused):
                raise ProtocolError(f"the planner refused: {admission.reason}")
        except BaseException:
            link.close()
            raise
    return link
