"""What the node daemon says on gpus.sock, to the plugin and to a job's processes, as packets.

As in job.py, a daemon serves every version up to its own, and no message names a job. The plugin is
answered in plain text. Times are of CLOCK_MONOTONIC.
"""

from typing import Annotated, Literal

import msgspec

from moorage.protocol.job import Refused, Seconds, Welcome

VERSION = 1

# Set by the SPANK plugin in jobs that have --gpu-mem.
SOCKET_VARIABLE = "MOORAGE_GPU_SOCKET"
SHARE_VARIABLE = "MOORAGE_GPU_MEM"
ENFORCEMENT_VARIABLE = "MOORAGE_GPU_ENFORCEMENT"
# The bytes that PyTorch's allocator may hold without a lease, where it is to be bounded.
ALLOCATOR_VARIABLE = "MOORAGE_GPU_ALLOCATOR"

MAX_STEPS = 128

Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 50)]


class Hello(msgspec.Struct, tag="hello", frozen=True):
    """Opens every connection.

    start: slurmstepd; is sent NAME=VALUE entries, each ending in a null. One with no name is the
        log's first line, and a bare `wait` says that a part of the share is still lent.
    wait: a task that is about to start; is sent `wait` now and then, until its share is free.
    log: slurmstepd; is sent lines for the job's log, and sends Leave when its tasks have exited.
    lease: a process of the job; answered by Welcome or Refused.
    """

    version: int
    role: Literal["start", "wait", "log", "lease"]
    # After a daemon's restart: the `extra_bytes` of a grant that it still holds, and as in Want.
    held_bytes: Bytes | None = None
    step_s: Seconds = 0


class Leave(msgspec.Struct, tag="leave", frozen=True):
    """Answered by the last lines, and then the connection ends."""


class Want(msgspec.Struct, tag="want", frozen=True):
    """A step is to begin. Answered, in time, by Grant or Denied."""

    # Its answer repeats this, so that one to a withdrawn request is known.
    serial: int
    # What it adds to the process's memory at rest. None while that is being measured.
    extra_bytes: Bytes | None
    # The longest that a step has taken.
    step_s: Seconds = 0
    # Of the steps that have ended.
    count: Bytes = 0
    # Whether other steps go on under its lease, which is then to grow.
    keeps: bool = False


class Withdraw(msgspec.Struct, tag="withdraw", frozen=True):
    """No step waits for the last Want any more."""


class Release(msgspec.Struct, tag="release", frozen=True):
    """The process is at rest, and has given its cached memory back to the driver."""

    # Whether a step has run out of memory.
    ran_out: bool = False


class Steps(msgspec.Struct, tag="steps", frozen=True):
    """Some of those since the last such message, and always the latest."""

    # Each one's number, when it was asked for, and when it ended.
    steps: Annotated[tuple[tuple[Bytes, Seconds, Seconds], ...], msgspec.Meta(max_length=MAX_STEPS)]
    # The latency that the program can bear, if it has said.
    budget_s: Seconds | None = None


class Grant(msgspec.Struct, tag="grant", frozen=True):
    """It stands, over any number of steps, until it is recalled and released."""

    serial: int
    # None for no bound.
    extra_bytes: int | None


class Recall(msgspec.Struct, tag="recall", frozen=True):
    """Release at the end of this step, or with `when_idle` once no further step follows."""

    when_idle: bool = False


class Pending(msgspec.Struct, tag="pending", frozen=True):
    """Sent every few seconds to a process that waits, so that it can tell a daemon that hangs."""


class Denied(msgspec.Struct, tag="denied", frozen=True):
    serial: int
    reason: str


FromJob = Hello | Leave | Want | Withdraw | Release | Steps
ToJob = Welcome | Refused | Grant | Recall | Pending | Denied
FROM_JOB: msgspec.json.Decoder[FromJob] = msgspec.json.Decoder(FromJob)
TO_JOB: msgspec.json.Decoder[ToJob] = msgspec.json.Decoder(ToJob)
