"""Compiles the hot loops with numba, and keeps the machine code where that is possible."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import xxhash

from moorage.errors import MoorageError

try:
    import numba
    from llvmlite import binding, ir
    from numba.core import cgutils
    from numba.extending import intrinsic, register_jitable
except ImportError as error:
    raise MoorageError(
        f"the LiDAR codec needs numba ({error}); install it with pip install 'moorage[lidar]'"
    ) from None

__all__ = ["cgutils", "intrinsic", "ir", "kernel", "numba", "part"]

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compiled at its first call. Later calls must pass the same types."""
    ready: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not ready:
            ready.append(_compile(function, tuple(map(numba.typeof, args))))
        return ready[0](*args, **kwargs)

    return call


def _compile(function: Any, types: tuple[Any, ...]) -> Any:
    if numba.config.DISABLE_JIT:
        raise MoorageError("the LiDAR codec only runs compiled; unset NUMBA_DISABLE_JIT")
    # numba names its files after the function and numbers them without a lock. With a name for
    # each processor and signature, ranks that race on a shared disk write the same thing.
    target = f"{binding.get_host_cpu_name()} {numba.config.CPU_NAME} {_features()} {types}"
    # numba watches only the kernel's own file, but the code holds parts and constants of others.
    target += _sources(Path(function.__code__.co_filename).parent)
    function.__qualname__ += "_" + xxhash.xxh64_hexdigest(target.encode())
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    try:
        return numba.njit([types], cache=True, **options)(function)
    except Exception:
        # No folder is writable, the disk is full, or the cache is damaged, which can raise
        # anything. A fault of the function itself is raised again here.
        return numba.njit([types], **options)(function)


@functools.cache
def _sources(folder: Path) -> str:
    return xxhash.xxh64_hexdigest(b"".join(map(Path.read_bytes, sorted(folder.glob("[!.]*.py")))))


def _features() -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def part(function: Callable[P, R]) -> Callable[P, R]:
    """A function for kernels to call."""
    register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function)
    return function
