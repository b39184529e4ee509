"""The ranks that open a history together: a folder each, one verdict, and their lending."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from moorage.checkpoint.attempt import WRITER
from moorage.checkpoint.folder import attempt_path
from moorage.checkpoint.frames.files import INDEX, SEGMENT, rank_name
from moorage.checkpoint.log import say
from moorage.checkpoint.presence import Process
from moorage.checkpoint.ranks import ranks_for
from moorage.errors import CheckpointError
from moorage.history.engine import Engine
from moorage.units import printable

if TYPE_CHECKING:
    from moorage.history.lending import Lending

_RANK = re.compile(r"rank-\d{5,}", re.ASCII)
# In the order in which ranks that disagree settle it.
_PLANS = (None, "greedy", "flow")


class Team:
    def __init__(self, comm: Any) -> None:
        self._comm, self._ranks = comm, ranks_for(comm or "self")
        self.size = self._ranks.size
        self._hosts = comm.allgather(socket.gethostname()) if self.size > 1 else [""]
        self.sharers = self._hosts.count(self._hosts[self._ranks.rank])
        self._lending: Lending | None = None

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """If it fails on one rank it raises on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self._agree(str(error))
            raise
        if fault := self._agree(""):
            raise CheckpointError(fault)

    def _agree(self, fault: str) -> str:
        ranks = self._ranks
        (badge,) = ranks.largest([ranks.size - ranks.rank if fault else 0])
        if not badge:
            return ""
        return f"rank {ranks.size - badge}: {ranks.broadcast(fault, ranks.size - badge)}"

    def folder_in(self, directory: str) -> str:
        names, shown = _names(directory), printable(directory)
        folders = sorted(filter(_RANK.fullmatch, names))
        if self._comm and any(map(INDEX.fullmatch, names)):
            raise CheckpointError(f"{shown} holds the history of one process; open it without comm")
        is_expected = len(folders) == (self.size if self._comm else 0)
        # Folders with nothing in them may be from a start that was cut short.
        if not is_expected and any(
            any(map(SEGMENT.fullmatch, _names(f"{directory}/{folder}"))) for folder in folders
        ):
            raise CheckpointError(
                f"{shown} holds the histories of {len(folders)} ranks; pass a comm of that size, "
                f"or open one of them, such as {shown}/{folders[0]}"
            )
        return f"{directory}/{rank_name(self._ranks.rank)}" if self._comm else directory

    def start_lending(self, engine: Engine, plan: str | None) -> None:
        if self.size == 1:
            return
        votes = [-_PLANS.index(plan if engine.attempt else None), int(not self._ranks.is_threaded)]
        least, is_unthreaded = self._ranks.largest(votes)
        if not (plan := _PLANS[-least]):
            return
        if is_unthreaded or not self._shares_folder(engine):
            need = "MPI_THREAD_MULTIPLE" if is_unthreaded else "one directory that all of them see"
            if self._ranks.rank == 0:
                say(f"ranks borrow no cache: that needs {need}")
            return
        from moorage.history.lending import Lending

        self._lending = Lending(engine, self._comm.Dup(), self._hosts, plan)
        self._ranks.before_shutdown(self._lending.leave)

    def _shares_folder(self, engine: Engine) -> bool:
        """Whether each finds itself and rank 0 by the path that a lender's flusher takes."""
        folder, own = engine.folder, (engine.attempt, msgspec.json.encode(Process.this()))
        writers = {self._ranks.rank: own, 0: self._comm.bcast(own)}
        try:
            is_apart = any(
                folder.read(f"../{rank_name(rank)}/{attempt_path(attempt)}/{WRITER}") != writer
                for rank, (attempt, writer) in writers.items()
            )
        except OSError:
            is_apart = True
        return not self._ranks.largest([int(is_apart)])[0]

    def stop_lending(self, *, with_all: bool) -> bool:
        """Whether all that was lent has been accounted for."""
        return not self._lending or self._lending.stop(with_all=with_all)

    def close(self) -> None:
        if not self._ranks.has_ended():
            self._ranks.close()


def _names(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:  # Opening it says why.
        return []
