"""Read a folder's newest whole checkpoint from outside the job that writes it."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from moorage.checkpoint.arguments import checked_step
from moorage.checkpoint.catalog import read_manifest
from moorage.checkpoint.chunks import chunks_of
from moorage.checkpoint.collector import collecting_rarely
from moorage.checkpoint.copies import SHARED, FolderCopy
from moorage.checkpoint.folder import CheckpointId, Folder, folder_path
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import DamagedError, Manifest
from moorage.checkpoint.rebuild import Rebuilder
from moorage.checkpoint.source import Source
from moorage.errors import BadInputError, CheckpointError

Result = TypeVar("Result")

# Nothing is held between passes here, so this is only for chunks in flight, or soon needed again.
READING_BYTES = 256 << 20


def none_is_whole(directory: str, faults: dict[str, str]) -> CheckpointError:
    listed = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
    return CheckpointError(
        f"no checkpoint in {directory} is usable ({listed}); to start over, move them away"
    )


def warn_of_fallback(directory: str, faults: dict[str, str], step: int) -> None:
    for name, fault in faults.items():
        say(f"skipped {os.path.join(directory, name)}: {fault}; falling back to step {step}")


def load(directory: str | os.PathLike[str], step: int | None = None) -> dict[Any, Any]:
    """The newest whole checkpoint, or the newest of `step`, as a dict.

    Models, optimizers and generators come back as their states. A checkpoint of several ranks
    comes back as `{rank: state}`. It only reads, so it is safe beside a running job.
    """
    if not isinstance(directory, str | os.PathLike):
        raise BadInputError(f"directory={directory!r}: not a folder's path")
    return with_newest(directory, None if step is None else checked_step(step), _states)


@collecting_rarely()
def _states(source: Source) -> dict[Any, Any]:
    maker, steps = Rebuilder(source), []
    for rank in range(source.catalog.ranks):
        maker.rank = rank
        steps.append(maker.new(source.catalog.tree(rank), ()))
    source.transfer.also_verify(chunks_of(source.catalog.files.values()))
    source.transfer.verify()
    states = {rank: step() for rank, step in enumerate(steps)}
    return states if len(states) > 1 else states[0]


@contextlib.contextmanager
def opened(folder: Folder, which: CheckpointId, found: Manifest) -> Iterator[Source]:
    with contextlib.closing(FolderCopy(folder, which, SHARED)) as copy:
        copy.open_early(file for shard in found.shards for file in shard.files)
        yield Source(which, found, [copy], READING_BYTES)


def with_newest(
    directory: str | os.PathLike[str],
    step: int | None,
    use: Callable[[Source], Result],
    only: CheckpointId | None = None,
) -> Result:
    """What `use` makes of the newest checkpoint in which it meets no damage."""
    directory = folder_path(directory)
    try:
        with contextlib.closing(Folder.at(directory)) as folder:
            while True:
                listed = folder.checkpoints()
                try:
                    return _first_whole(folder, directory, [only] if only else listed, step, use)
                except _NoneFoundError as error:
                    # A running job may have replaced them while they were being read.
                    if folder.checkpoints() == listed:
                        raise CheckpointError(str(error)) from None
    except OSError as error:
        raise CheckpointError(f"cannot read {directory}: {error.strerror}") from error


class _NoneFoundError(Exception):
    pass


def _first_whole(
    folder: Folder,
    directory: str,
    listed: list[CheckpointId],
    step: int | None,
    use: Callable[[Source], Result],
) -> Result:
    faults: dict[str, str] = {}
    other_steps = set()
    for which in listed:
        try:
            found = read_manifest(folder, which)
            if step is not None and found.step != step:
                other_steps.add(found.step)
                continue
            with opened(folder, which, found) as source:
                result = use(source)
        except DamagedError as error:
            faults[which.name] = str(error)
            continue
        warn_of_fallback(directory, faults, found.step)
        return result
    if other_steps:
        steps = ", ".join(map(str, sorted(other_steps)))
        damage = "".join(f"; {name}: {fault}" for name, fault in faults.items())
        raise _NoneFoundError(
            f"{directory} has no whole checkpoint of step {step}; it has steps {steps}{damage}"
        )
    if faults:
        raise _NoneFoundError(none_is_whole(directory, faults))
    raise _NoneFoundError(f"{directory} has no checkpoint")
