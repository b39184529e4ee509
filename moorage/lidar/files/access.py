"""Names the file in an error, and writes a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from moorage.errors import BadInputError, MoorageError
from moorage.units import printable


def shown(path: Path | str) -> str:
    return printable(str(path), 1000)


@contextlib.contextmanager
def about(path: Path | str) -> Iterator[None]:
    try:
        yield
    except MoorageError as error:
        raise type(error)(f"{shown(path)}: {error}") from None
    except OSError as error:
        raise BadInputError(f"{shown(path)}: {error.strerror or error}") from None


def partial_in(folder: Path) -> Path:
    return folder / f".moorage-{secrets.token_hex(6)}.partial"


def sync_folder(folder: Path) -> None:
    # Some shared file systems refuse, having made the change durable already.
    with contextlib.suppress(OSError):
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def replace_file(path: Path, data: bytes) -> None:
    partial = partial_in(path.parent)
    try:
        with open(partial, "xb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        os.replace(partial, path)
        sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, data: bytes) -> None:
    """For a path that the user gave."""
    with about(path):
        if path.exists() and not path.is_file():
            # Renaming would replace /dev/null or a pipe.
            path.write_bytes(data)
        else:
            replace_file(Path(os.path.realpath(path)), data)


def check_not_input(output: Path, *inputs: Path | None) -> None:
    for each in filter(None, inputs):
        with contextlib.suppress(OSError):
            if output.samefile(each):
                raise BadInputError(f"{shown(output)}: that is also an input; write elsewhere")
