"""Checks of the arguments that AdamW does not have."""

import numbers
import os
from typing import Any, NamedTuple

from moorage.errors import BadInputError
from moorage.offload import site
from moorage.offload.cache import SMALLEST_BYTES
from moorage.units import parse_size_bytes, printable


class Settings(NamedTuple):
    # None: the site's, wherever the optimizer comes to run.
    paths: tuple[str, ...] | None
    cache_bytes: int
    device_share: float | None

    def folders(self) -> list[str]:
        return site.default_paths() if self.paths is None else list(self.paths)


def checked(paths: Any, host_cache: Any, device_share: Any) -> Settings:
    return Settings(_paths(paths), _cache_bytes(host_cache), _share(device_share))


def _paths(paths: Any) -> tuple[str, ...] | None:
    if paths is None:
        return None
    try:
        given = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
        names = [os.fsdecode(path) for path in given]
    except TypeError:
        names = []
    if not names or not all(name and "\0" not in name for name in names):
        raise BadInputError(
            f'paths={printable(repr(paths))}: not a list of folders; write ["/scratch"], or None '
            "for the site's"
        )
    folders = [os.path.abspath(os.path.expanduser(name)) for name in names]
    return tuple({os.path.realpath(folder): folder for folder in folders}.values())


def _cache_bytes(host_cache: Any) -> int:
    try:
        size = parse_size_bytes(host_cache) if isinstance(host_cache, str) else host_cache
    except BadInputError:
        size = None
    if not (isinstance(size, numbers.Real) and SMALLEST_BYTES <= float(size) < 1 << 60):
        raise BadInputError(
            f"host_cache={printable(repr(host_cache))}: not a size of at least "
            f'{SMALLEST_BYTES >> 10}K; write "256M", or a count of bytes'
        )
    return int(float(size))


def _share(share: Any) -> float | None:
    if share is not None and not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
        raise BadInputError(f"device_share={printable(repr(share))}: write from 0 to 1, or None")
    return None if share is None else float(share)
