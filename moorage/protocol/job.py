"""What a job's processes and the node daemon say to each other, as packets.

Users pin the library in images, so a daemon serves every version up to its own, and both ends
ignore fields that they do not know. No message names a job or a user: the daemon asks the kernel.
Both ends are on one node, so times are Unix times.
"""

from typing import Annotated, Literal

import msgspec

VERSION = 1

# Set by the SPANK plugin in jobs that have a --ckpt flag.
SOCKET_VARIABLE = "MOORAGE_SOCKET"
DIRECTORY_VARIABLE = "MOORAGE_CKPT_DIR"

Reason = Literal["preemption", "time-limit", "rehearsal"]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class Hello(msgspec.Struct, tag="hello", frozen=True):
    """Opens every connection, and is answered by Welcome or Refused.

    notices: a Checkpointer; stays connected, sends Progress and Finished, receives notices.
    flusher: wants the job's flusher; Welcome carries a socket to it, and the connection ends.
    command: the process that runs --ckpt-command; receives notices, sends CommandEnded.
    plugin: slurmstepd has recorded a step; Welcome means that the daemon has read it.
    """

    version: int
    role: Literal["notices", "flusher", "command", "plugin"]


class Welcome(msgspec.Struct, tag="welcome", frozen=True):
    version: int


class Refused(msgspec.Struct, tag="refused", frozen=True):
    reason: str


class Progress(msgspec.Struct, tag="progress", frozen=True):
    """A Checkpointer's whole standing, sent when it changes and after reconnecting."""

    # When the state in the newest durable checkpoint of this process was captured.
    durable_at: Seconds | None = None
    # Measured: from the call to save until durable, and from one tick to the next.
    save_s: Seconds | None = None
    tick_s: Seconds | None = None
    # True only while it sits in tick with the current step durable on every rank.
    waiting: bool = False
    # Measured: from the call to save until captured. None unless the flusher is the daemon's.
    capture_s: Seconds | None = None
    # True only while it sits in tick with the current step captured on every rank, by flushers
    # that outlive the job, and not yet durable.
    captured: bool = False
    # The last notice whose save became durable.
    answered: int | None = None


class Finished(msgspec.Struct, tag="finished", frozen=True):
    """The `with` block ended without an exception: an exit now is a real end."""


class CommandEnded(msgspec.Struct, tag="command-ended", frozen=True):
    status: int


class Notice(msgspec.Struct, tag="notice", frozen=True):
    """Save now. Sent again, with the same id and a later `expires_at`, while it stands."""

    # The same on all nodes of the job, and larger for a later notice.
    id: int
    reason: Reason
    # The checkpoint must be durable by then.
    deadline: float
    # The lease: unless renewed, the notice lapses then.
    expires_at: float
    # Whether the job is about to be stopped, and so should wait after saving.
    wait: bool
    # One line for the job's log.
    text: str
    # Whether the job may be stopped once it is captured, and so should report that.
    flush_behind: bool = False


class Withdrawn(msgspec.Struct, tag="withdrawn", frozen=True):
    """The notice no longer stands: carry on."""


class Adopt(msgspec.Struct, tag="adopt", frozen=True):
    """To a flusher, on its control socket, with one descriptor: serve this client."""


class FlushBehind(msgspec.Struct, tag="flush-behind", frozen=True):
    """To a flusher, on its control socket: the job is evicted, so end once the clients are done.

    The rate holds only while the socket stays open: a checkpoint matters more than the bound.
    """

    bytes_per_s: int


FROM_JOB: msgspec.json.Decoder[Hello | Progress | Finished | CommandEnded] = msgspec.json.Decoder(
    Hello | Progress | Finished | CommandEnded
)
TO_JOB: msgspec.json.Decoder[Welcome | Refused | Notice | Withdrawn] = msgspec.json.Decoder(
    Welcome | Refused | Notice | Withdrawn
)


def flusher_command(python: str, control_fd: int, pool_bytes: int) -> list[str]:
    """How a flusher is started. It ends once its control socket and clients have all closed.

    Its exit status is 0 unless a client's last save failed.
    """
    return [python, "-I", "-m", "moorage.checkpoint.flusher", str(control_fd), str(pool_bytes)]
