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


Question = AskStatus | AskWhy | AskPlan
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


class Status(msgspec.Struct, frozen=True):
    mode: str
    nodes_connected: int
    problems: tuple[str, ...]
    urgent: tuple[UrgentStatus, ...]
    checkpointing: tuple[CheckpointingStatus, ...]
    events: tuple[Event, ...]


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


class Reply(msgspec.Struct, frozen=True):
    answer: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    bad_input: bool = False


Answer = TypeVar("Answer", Status, Why, Quote)


def ask(config: Config, question: Question, kind: type[Answer]) -> Answer:
    async def exchange() -> Reply:
        link = await dial(config, node=None)
        try:
            await link.send(question)
            return await asyncio.wait_for(link.receive(msgspec.json.Decoder(Reply)), _ANSWER_S)
        finally:
            link.close()

    try:
        reply = asyncio.run(exchange())
    except LINK_ERRORS as error:
        errno = getattr(error, "errno", None) or 0
        cause = os.strerror(errno) if errno > 0 else str(error) or "timed out"
        address = f"{config.planner.host}:{config.planner.port}"
        raise MoorageError(f"no answer from the planner at {address}: {cause}") from None
    if reply.error is not None:
        raise (BadInputError if reply.bad_input else MoorageError)(reply.error)
    return msgspec.json.decode(reply.answer, type=kind)
