"""NumPy's .npy. Nothing is ever unpickled."""

import io
import tokenize

import numpy as np

from moorage.errors import BadInputError
from moorage.units import printable

MAGIC = b"\x93NUMPY"
# An array with more columns than this has a column for each point.
_MOST_COLUMNS = 16


def load(data: bytes) -> np.ndarray:
    if not data.startswith(MAGIC):
        raise BadInputError("it is no .npy file")
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, MemoryError, tokenize.TokenError) as error:
        if "allow_pickle" in str(error):
            raise BadInputError("it holds Python objects, which are never unpickled") from None
        raise BadInputError(f"it is cut short or damaged ({printable(str(error))})") from None


def read(data: bytes) -> np.ndarray:
    array = load(data)
    fields = {name.lower(): name for name in array.dtype.names or ()}
    if fields.keys() >= set("xyz"):
        columns = [array[fields[axis]].ravel() for axis in "xyz"]
        if all(each.dtype.kind in "fiu" and len(each) == array.size for each in columns):
            array = np.stack(columns, axis=1)
    if array.dtype.kind not in "fiu":
        raise BadInputError(f"it holds {printable(str(array.dtype))}, not numbers x, y and z")
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= _MOST_COLUMNS:
        raise BadInputError(
            f"its shape is {array.shape}; a scan has a row for each point, with x, y and z first"
        )
    return array.reshape(-1, array.shape[-1])[:, :3]


def write(points: np.ndarray, slack_m: float) -> bytes:
    out = io.BytesIO()
    np.save(out, points)
    return out.getvalue()
