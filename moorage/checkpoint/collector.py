"""Keep Python's cycle collector out of a save or a restore.

They make a few short-lived objects for each array. With thousands of arrays that sets off full
collections, each of which walks all of torch and takes longer than the work itself.
"""

import contextlib
import gc
from collections.abc import Iterator

# Still a bound on the garbage that other threads, or a provider, can pile up.
_OBJECTS_BETWEEN_COLLECTIONS = 300_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    young, *older = gc.get_threshold()
    if not 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
