"""The protocol between kinds of state and the data mover.

A Provider takes an object apart into simpler things. A Block is where that ends for bulk data: an
array's bytes, which the mover reads and writes a range at a time.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moorage.checkpoint.providers import dtypes
from moorage.errors import BadInputError

Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]


class Provider(Protocol):
    """Teaches Moorage a type. Its `name` is stored in checkpoints."""

    @property
    def name(self) -> str: ...

    def owns(self, value: Any) -> bool: ...

    def get(self, value: Any) -> Any:
        """The value's state, made of anything that can be saved."""

    def put(self, target: Any, state: Any) -> Any:
        """Fill `target` or make a new value, and return it. `target` is None if there is none."""


class Region(NamedTuple):
    """Where a block lies in an array that is spread over ranks."""

    global_shape: Shape
    offsets: Shape
    # Tells apart arrays of one name that different sets of ranks hold, such as pipeline stages.
    scope: str = ""
    # A DTensor's, as "R" or "S" and a dimension.
    placements: tuple[str, ...] | None = None


class Block:
    """An array's bytes in C order, wherever they are. Subclasses give `read` and `write`."""

    shape: Shape
    size_bytes: int
    # As the manifest spells them. The first says what `load` makes: "ndarray" or "tensor".
    saved_kind: str
    saved_dtype: str
    saved_region: Region | None = None

    def __init__(self, shape: Iterable[int], dtype: Any) -> None:
        self.shape = _whole_numbers("shape", shape)
        self.saved_kind, self.saved_dtype, item_bytes = dtypes.describe(dtype)
        self.size_bytes = math.prod(self.shape) * item_bytes

    def read(self, start: int, room: memoryview) -> None:
        """Fill `room` with the bytes from `start` on."""
        raise NotImplementedError(f"{type(self).__name__} has no read")

    def write(self, start: int, data: memoryview) -> None:
        """Take `data` as the bytes from `start` on. It is valid only during the call."""
        raise NotImplementedError(f"{type(self).__name__} has no write")

    def host_address(self) -> int | None:
        """Where the bytes are, if they lie in host memory just as they are saved."""
        return None

    def memory_identity(self) -> object:
        """Equal for two blocks that are the same view of the same memory."""
        return id(self)

    def can_be_written(self) -> bool:
        return True

    def takes_loose_writes(self) -> bool:
        """Whether `write` may be called in any order, and from several threads at once."""
        return False


def keeps_own_bytes(value: object) -> bool:
    """Whether it is a tensor without memory, as offloaded state is, which makes its own Block."""
    return hasattr(type(value), "__moorage_block__")


class Shard:
    """This rank's piece of a larger array: `array` begins at `offsets` in `global_shape`."""

    def __init__(self, array: Any, global_shape: Iterable[int], offsets: Iterable[int]) -> None:
        if not hasattr(array, "shape") or isinstance(array, np.generic):
            raise BadInputError(f"Shard: a {type(array).__name__} is not an array or a tensor")
        self.array = array
        self.global_shape = _whole_numbers("global_shape", global_shape)
        self.offsets = _whole_numbers("offsets", offsets)
        self.region()

    def region(self) -> Region:
        shape, whole, offsets = tuple(self.array.shape), self.global_shape, self.offsets
        if not len(shape) == len(whole) == len(offsets) or any(
            start + size > end for start, size, end in zip(offsets, shape, whole, strict=True)
        ):
            raise BadInputError(f"Shard: a piece of {shape} at {offsets} does not lie in {whole}")
        return Region(whole, offsets)


def _whole_numbers(what: str, values: Iterable[int]) -> Shape:
    try:
        if min(numbers := tuple(map(operator.index, values)), default=0) >= 0:
            return numbers
    except TypeError:
        pass
    raise BadInputError(f"{what}={values!r}: not whole numbers from 0 up, one for each dimension")
