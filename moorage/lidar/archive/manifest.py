"""A drive's manifest: what the drive is to hold. It is written before any scan."""

import errno
import shutil
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec
import xxhash

from moorage.errors import MoorageError
from moorage.lidar.archive.segments import DamagedError, FileName
from moorage.lidar.files.access import partial_in, replace_file, shown, sync_folder

VERSION = 1
_FORMAT = "moorage-lidar-drive"
_FILE = "manifest"

Corner = tuple[float, float, float]
T = TypeVar("T")


class NewerError(MoorageError):
    pass


class _Head(msgspec.Struct, frozen=True, kw_only=True):
    format: str = _FORMAT
    version: int = VERSION


class Manifest(_Head, frozen=True, kw_only=True):
    measure: Literal["max", "rmse"]
    metres: float
    # Checksums of all the poses, and of the first scan: enough to tell one drive from another.
    poses: str
    first_scan: str
    # Where the scans lie, if the poses say.
    area: tuple[Corner, Corner] | None
    scans: tuple[FileName, ...]


class Outline(NamedTuple):
    area: tuple[Corner, Corner] | None
    scans: int


class _Unnamed(msgspec.Struct):
    area: tuple[Corner, Corner] | None
    scans: list[msgspec.Raw]


def read(folder: Path) -> Manifest:
    return _read(folder, Manifest)


def outline(folder: Path) -> Outline:
    """Leaves out the names, which cost the most time and memory."""
    found = _read(folder, _Unnamed)
    return Outline(found.area, len(found.scans))


def _read(folder: Path, kind: type[T]) -> T:
    name = shown(f"{folder.name}/{_FILE}")
    try:
        checksum, _, text = (folder / _FILE).read_bytes().removesuffix(b"\n").partition(b" ")
        if checksum != xxhash.xxh3_64_hexdigest(text).encode():
            raise DamagedError(f"{name} is damaged")
        if (version := msgspec.json.decode(text, type=_Head).version) > VERSION:
            raise NewerError(
                f"{name} has version {version}, and this Moorage reads {VERSION}; upgrade it"
            )
        return msgspec.json.decode(text, type=kind)
    except OSError as error:
        raise DamagedError(f"{name}: {error.strerror}") from None
    except msgspec.DecodeError:
        raise DamagedError(f"{name} is damaged") from None


def write(folder: Path, manifest: Manifest) -> None:
    text = msgspec.json.encode(manifest)
    replace_file(folder / _FILE, b"%s %s\n" % (xxhash.xxh3_64_hexdigest(text).encode(), text))


def create(folder: Path, manifest: Manifest) -> None:
    """Makes the folder with its manifest, unless another adder has. Of several, one wins."""
    partial = partial_in(folder.parent)
    partial.mkdir()
    try:
        write(partial, manifest)
        partial.rename(folder)
        sync_folder(folder.parent)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
