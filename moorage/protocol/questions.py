"""What people's commands ask the planner. The answers are also the commands' public JSON."""

import asyncio
import os
from typing import Annotated, TypeVar

import msgspec

from moorage.config import Config
from moorage.errors import BadInputError, MoorageError
from moorage.protocol.cluster import JobId, dial
from moorage.protocol.job import Seconds
from moorage.protocol.link import LINK_ERRORS

# The planner may itself be waiting for an absent slurmctld.
_ANSWER_S = 60
MAX_NODES = 10_000_000


class AskStatus(msgspec.Struct, tag="status", frozen=True):
    pass


class AskWhy(msgspec.Struct, tag="why", frozen=True):
    job: JobId


class AskPlan(msgspec.Struct, tag="plan", frozen=True):
    nodes: Annotated[int, msgspec.Meta(ge=1, le=MAX_NODES)]
    within_s: Seconds
    partition: str | None = None
    # A pending job, whose request stands in place of `nodes` and `partition`.
    job: JobId | None = None


class AskRehearse(msgspec.Struct, tag="rehearse", frozen=True):
    """Answered only once the job has saved, or its time is up."""

    job: JobId
    within_s: Seconds | None = None


Question = AskStatus | AskWhy | AskPlan | AskRehearse
QUESTION: msgspec.json.Decoder[Question] = msgspec.json.Decoder(Question)


class Event(msgspec.Struct, frozen=True):
    time: float
    job: str
    text: str


class VictimStatus(msgspec.Struct, frozen=True):
    id: str
    action: str
    state: str


class UrgentStatus(msgspec.Struct, frozen=True):
    id: str
    user: str
    deadline: float | None
    # waiting, late, or a hand-over's stage.
    state: str
    summary: str
    nodes: tuple[str, ...]
    victims: tuple[VictimStatus, ...]


class CheckpointingStatus(msgspec.Struct, frozen=True):
    id: str
    user: str
    nodes: int
    asked_by: str
    unsaved_seconds: float
    save_seconds: float | None
    capture_seconds: float | None = None
    flushes_behind: bool = False


class FlushingStatus(msgspec.Struct, frozen=True):
    id: str
    user: str
    nodes: tuple[str, ...]
    since: float


class MemoryStatus(msgspec.Struct, frozen=True):
    """The steps of one job that have one class, over all its nodes that have tiers."""

    id: str
    user: str
    mem_tier: str
    nodes: int
    # The fastest first.
    tier_bytes: tuple[int, ...]
    other_bytes: int
    swapped_bytes: int
    promoted_bytes: int
    demoted_bytes: int
    # By the cause.
    failed_bytes: dict[str, int]
    batches: int
    moving_seconds: float


class TenantStatus(msgspec.Struct, frozen=True):
    id: str
    user: str
    role: str
    state: str
    enforcement: str
    share_bytes: int
    used_bytes: int
    peak_bytes: int
    leased_bytes: int
    # None where steps are not counted.
    steps_per_second: float | None
    latency_seconds: float | None
    budget_seconds: float | None


class GpuStatus(msgspec.Struct, frozen=True):
    node: str
    index: int
    name: str
    total_bytes: int
    other_bytes: int
    verdict: str
    summed_speed: float | None
    tenants: tuple[TenantStatus, ...]


class Status(msgspec.Struct, frozen=True):
    mode: str
    nodes_connected: int
    problems: tuple[str, ...]
    urgent: tuple[UrgentStatus, ...]
    checkpointing: tuple[CheckpointingStatus, ...]
    events: tuple[Event, ...]
    flushing: tuple[FlushingStatus, ...] = ()
    enabled: bool = True
    memory: tuple[MemoryStatus, ...] = ()
    gpus: tuple[GpuStatus, ...] = ()


class Why(msgspec.Struct, frozen=True):
    job: str
    summary: str
    events: tuple[Event, ...]


class PlannedVictim(msgspec.Struct, frozen=True):
    id: str
    action: str
    reason: str


class CurvePoint(msgspec.Struct, frozen=True):
    deadline: int
    loss: float


class Quote(msgspec.Struct, frozen=True):
    """What an urgent job would cost now."""

    feasible: bool
    summary: str
    loss: float | None = None
    seconds: int | None = None
    nodes: tuple[str, ...] = ()
    victims: tuple[PlannedVictim, ...] = ()
    curve: tuple[CurvePoint, ...] = ()
    solve_seconds: float = 0
    # The jobs that are left to end by themselves.
    awaited: tuple[str, ...] = ()
    gap: float = 0


class Rehearsed(msgspec.Struct, frozen=True):
    job: str
    summary: str
    # From the notice.
    captured_seconds: float | None
    durable_seconds: float
    # What plans now count on: until it is captured if it flushes behind, else until durable.
    allowed_seconds: int
    flushes_behind: bool


class Reply(msgspec.Struct, frozen=True):
    answer: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    bad_input: bool = False


def reply(answer: msgspec.Struct) -> Reply:
    return Reply(msgspec.Raw(msgspec.json.encode(answer)))


Answer = TypeVar("Answer", Status, Why, Quote, Rehearsed)


def ask(config: Config, question: Question, kind: type[Answer], takes_s: float = 0) -> Answer:
    async def exchange() -> Reply:
        link = await dial(config, node=None)
        try:
            await link.send(question)
            async with asyncio.timeout(takes_s + _ANSWER_S):
                return await link.receive(msgspec.json.Decoder(Reply))
        finally:
            link.close()

    try:
        heard = asyncio.run(exchange())
    except LINK_ERRORS as error:
        errno = getattr(error, "errno", None) or 0
        cause = os.strerror(errno) if errno > 0 else str(error) or "timed out"
        if isinstance(error, EOFError):
            cause = "it closed the connection"
        address = f"{config.planner.host}:{config.planner.port}"
        raise MoorageError(f"no answer from the planner at {address}: {cause}") from None
    if heard.error is not None:
        raise (BadInputError if heard.bad_input else MoorageError)(heard.error)
    return msgspec.json.decode(heard.answer, type=kind)
