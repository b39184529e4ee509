"""A process of a job that is connected to the node daemon, and can be given notices."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.protocol.job import Notice, Progress, Withdrawn


@dataclass(eq=False)
class Client:
    """A Checkpointer, or the runner of --ckpt-command."""

    step: int
    is_library: bool
    send: Callable[[Notice | Withdrawn], None]
    progress: Progress = field(default_factory=Progress)
    finished: bool = False
    command_status: int | None = None
    connected: bool = True
