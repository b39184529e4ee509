"""A binary range coder of 32 bits, without carries. One function serves both directions."""

import numpy as np

from moorage.lidar.codec.compiled import part
from moorage.lidar.codec.values import Integers

_LOW, _HIGH, _VALUE, POSITION, _DECODING = range(5)
_ALL = (1 << 32) - 1
# A bit writes at most this many bytes, and the decoder reads this many ahead.
WIDTH_BYTES = 4


def encoder_state() -> Integers:
    return np.array([0, _ALL, 0, 0, False])


def decoder_state(stream: bytes) -> Integers:
    value = int.from_bytes(stream[:WIDTH_BYTES].ljust(WIDTH_BYTES, b"\0"))
    return np.array([0, _ALL, value, WIDTH_BYTES, True])


def last_byte(state: Integers) -> bytes:
    """With the zeros that the decoder reads past the end, it lies within the range."""
    return bytes([(int(state[_LOW]) >> 24) + 1])


def unread_bytes(state: Integers, stream: bytes) -> int:
    """Zero after the last bit that was coded, and never less."""
    return len(stream) - 1 + WIDTH_BYTES - int(state[POSITION])


@part
def code_bit(state: Integers, stream: Integers, bit: int, chance: int) -> int:
    """`chance` is that of a one, in 1/65536. The decoder returns what it reads, for `bit`."""
    low, high = state[_LOW], state[_HIGH]
    middle = low + ((high - low) * chance >> 16)
    if state[_DECODING]:
        bit = 1 if state[_VALUE] <= middle else 0
    low, high = (low, middle) if bit else (middle + 1, high)
    while low >> 24 == high >> 24:
        at = state[POSITION]
        if state[_DECODING]:
            state[_VALUE] = (state[_VALUE] << 8 & _ALL) + (stream[at] if at < len(stream) else 0)
        else:
            stream[at] = low >> 24
        state[POSITION] = at + 1
        low, high = low << 8 & _ALL, (high << 8 & _ALL) + 255
    state[_LOW], state[_HIGH] = low, high
    return bit
