"""Checks of what users pass to a Checkpointer."""

import contextlib
import numbers
import operator
import os
from typing import Any

from moorage.checkpoint.capture.run import Mode
from moorage.checkpoint.folder import folder_path
from moorage.checkpoint.pool import SMALLEST_POOL_BYTES
from moorage.errors import BadInputError, CheckpointError
from moorage.protocol.job import DIRECTORY_VARIABLE
from moorage.units import parse_size_bytes, printable


def checked_directory(directory: str | os.PathLike[str] | None) -> str:
    path = os.environ.get(DIRECTORY_VARIABLE) if directory is None else os.fspath(directory)
    if not path:
        raise CheckpointError(
            "no checkpoint directory; pass one to Checkpointer, or submit with --ckpt-dir=DIR"
        )
    return folder_path(path)


def checked_every(every: Any) -> float | None:
    if every is not None and not (isinstance(every, numbers.Real) and float(every) >= 0):
        raise BadInputError(
            f"every={every!r}: not a number of seconds; write 600, or math.inf for never"
        )
    return None if every is None else float(every)


def checked_keep(keep: Any) -> int:
    if not isinstance(keep, numbers.Integral) or int(keep) < 1:
        raise BadInputError(f"keep={keep!r}: at least one checkpoint must be kept")
    return int(keep)


def checked_pool(pool: Any) -> int | None:
    size = parse_size_bytes(pool) if isinstance(pool, str) else pool
    if size is None:
        return None
    if not isinstance(size, numbers.Integral) or int(size) < SMALLEST_POOL_BYTES:
        least = f"{SMALLEST_POOL_BYTES >> 10}K"
        raise BadInputError(f'pool={pool!r}: not a size of at least {least}; write "256M"')
    return int(size)


def checked_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if 0 <= (number := operator.index(step)) < 2**63:
            return number
    raise BadInputError(f"step={printable(repr(step))}: not a whole number from 0 up")


def checked_mtbf(mtbf: Any) -> float:
    if not (isinstance(mtbf, numbers.Real) and float(mtbf) > 0):
        raise BadInputError(f"mtbf={mtbf!r}: not a number of seconds above 0; write 86400")
    return float(mtbf)


def checked_lazy(lazy: Any) -> Mode:
    if lazy not in (True, False, "audit"):
        raise BadInputError(f'lazy={lazy!r}: write True, False or "audit"')
    return "audit" if lazy == "audit" else "lazy" if lazy else "eager"


def checked_local(local: Any, partner: Any, *, is_threaded: bool) -> str | None:
    if partner not in (True, False):
        raise BadInputError(f"partner={partner!r}: write True or False")
    if local is None and partner:
        raise BadInputError("partner=True needs a node-local folder for its copies; pass local=")
    if partner and not is_threaded:
        raise BadInputError("partner=True needs MPI_THREAD_MULTIPLE, which is mpi4py's default")
    if local is not None and not (isinstance(local, str | os.PathLike) and os.fspath(local)):
        raise BadInputError(f"local={local!r}: not a folder's path")
    return None if local is None else os.path.abspath(os.path.expanduser(local))
