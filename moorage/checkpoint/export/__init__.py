"""Turn a checkpoint into one file that needs no Moorage. It streams, and needs no torch."""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import msgspec

from moorage.checkpoint.export import safetensors_file, torch_file
from moorage.checkpoint.export.selection import Selection
from moorage.checkpoint.folder import CheckpointId
from moorage.checkpoint.reader import with_newest
from moorage.checkpoint.source import Source
from moorage.checkpoint.survey import Scope
from moorage.checkpoint.transfer import Transfer
from moorage.errors import BadInputError
from moorage.units import printable

_FORMATS = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch"}
# Each gives the number of tensors that it wrote, and the names of the values that it left out.
_WRITERS: dict[str, Callable[[BinaryIO, Any, Transfer, int], tuple[int, list[str]]]] = {
    "safetensors": safetensors_file.write,
    "torch": torch_file.write,
}


class Exported(msgspec.Struct):
    """Its fields are the command line's JSON."""

    file: str
    format: str
    checkpoint: str
    step: int
    tensors: int
    size_bytes: int
    left_out: list[str]
    differed: list[str]


def export(
    scope: Scope, file: str, *, step: int | None, key: str | None, rank: int | None, force: bool
) -> Exported:
    path = os.path.abspath(os.path.expanduser(file))
    shown = printable(file, 1000)
    if not (form := _FORMATS.get(os.path.splitext(path)[1].lower())):
        raise BadInputError(f"{shown}: end its name with one of {', '.join(_FORMATS)}")
    if CheckpointId.named(os.path.basename(os.path.realpath(os.path.dirname(path)))):
        raise BadInputError(f"{shown}: that is inside a checkpoint; write it elsewhere")
    if os.path.lexists(path) and not force:
        raise BadInputError(f"{shown} exists; add --force to replace it")
    write = functools.partial(_write, path=path, form=form, key=key, rank=rank)
    return with_newest(scope.directory, step, write, scope.only)


def _write(source: Source, path: str, form: str, key: str | None, rank: int | None) -> Exported:
    selection, step = Selection(source, key, rank), source.manifest.step
    with _whole_or_absent(path) as out:
        tensors, left_out = _WRITERS[form](out, selection.value, source.transfer, step)
        size_bytes = out.seek(0, os.SEEK_END)
    name = source.which.name
    return Exported(path, form, name, step, tensors, size_bytes, left_out, selection.differed)


@contextlib.contextmanager
def _whole_or_absent(path: str) -> Iterator[BinaryIO]:
    partial = os.path.join(os.path.dirname(path), f".moorage-{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise BadInputError(f"cannot write {printable(path, 1000)}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
