"""Ranks decide together, and fail together.

Every meeting is one all-reduce of one shape. So ranks that are in different calls, or one that
is leaving with an exception, still meet the others, who raise and do not hang.
"""

import contextlib
import enum
from collections.abc import Iterator

from moorage.checkpoint.ranks import Ranks
from moorage.errors import CheckpointError

_VOTES = 8
# The others may be in a collective of the job's own, and never come.
_LEAVING_S = 2.0


class Call(enum.IntEnum):
    OPEN = 1
    RESTORE = 2
    TICK = 3
    SAVE = 4
    CLOSE = 5


class Ballot:
    """Set `votes` inside a meeting; after it, each is the largest that any rank gave."""

    def __init__(self) -> None:
        self.votes: list[int] = []


class Agreement:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.rank, self.size = ranks.rank, ranks.size
        # Lower ranks give larger values, so that a vote finds the lowest rank that has something.
        self.badge = ranks.size - ranks.rank
        self._broken: str | None = None

    @property
    def is_broken(self) -> bool:
        """Whether the ranks can never meet again."""
        return bool(self._broken) or self._ranks.has_ended()

    @contextlib.contextmanager
    def meeting(self, call: Call, step: int = 0) -> Iterator[Ballot]:
        """Run the block, then meet. If it raised on any rank, this raises on all."""
        if self._broken:
            raise CheckpointError(self._broken)
        ballot = Ballot()
        if self._ranks.has_ended():
            if call is not Call.CLOSE:
                raise CheckpointError("MPI or torch.distributed has been shut down")
            yield ballot  # Each rank can still see the last save through by itself.
            return
        error: Exception | None = None
        try:
            yield ballot
        except Exception as caught:
            error = caught
        votes = ballot.votes + [0] * (_VOTES - len(ballot.votes))
        if self.size > 1:
            self._broken = "an earlier call was interrupted while the ranks were meeting"
        left, failed, *rest = self._ranks.largest(
            [0, self.badge if error else 0, call, -call, step, -step, *votes]
        )
        self._broken = _discord(self.size - left if left else None, *rest[:4])
        if self._broken:
            raise error or CheckpointError(self._broken)
        if failed:
            fault = self.hear(failed, str(error))
            raise error or CheckpointError(f"on rank {self.size - failed}: {fault}")
        ballot.votes = rest[4 : 4 + len(ballot.votes)]

    def hear(self, badge: int, text: str) -> str:
        """Straight after a meeting: the text of the rank whose badge won a vote."""
        return self._ranks.broadcast(text, self.size - badge)

    def leave(self) -> None:
        """Tell the ranks that will meet next that this one is not coming back."""
        if not self.is_broken:
            self._broken = "this rank has left"
            with contextlib.suppress(TimeoutError, CheckpointError):
                self._ranks.largest([self.badge] + [0] * (5 + _VOTES), _LEAVING_S)

    def close(self) -> None:
        # Freeing a communicator is collective too.
        if not self.is_broken:
            self._ranks.close()


def _discord(
    left: int | None, call: int, least_call: int, step: int, least_step: int
) -> str | None:
    if left is not None:
        return f"rank {left} left its Checkpointer with an exception"
    if call != -least_call:
        calls = f"{Call(-least_call).name} and {Call(call).name}".lower()
        return f"ranks are in different calls, {calls}; all must make the same ones"
    if step != -least_step:
        return f"ranks gave different steps, from {-least_step} to {step}"
    return None
