"""Predicts whether each cell is occupied, codes that, and learns from it: all in integers.

The model is a network with one hidden layer and sparse inputs. It starts from weights that were
learnt on generated streets, and both sides go on training it on the cells coded so far.
"""

import functools
from importlib import resources

import numpy as np

from moorage.lidar.codec.compiled import kernel, part
from moorage.lidar.codec.features import DENSITIES, FIRST, ROWS
from moorage.lidar.codec.range_coder import code_bit
from moorage.lidar.codec.rows import WIDTH, add_to_rows, sum_rows
from moorage.lidar.codec.values import Integers

# One network for the leaves, one for their parents, and one for all above.
NETWORKS = 3
# Weights have 20 bits after the point, and are stored with 6.
WEIGHT_BITS, STORED_BITS = 20, 6
# In 1/4096.
LEARNING_RATE = 32
# Log-odds have 8 bits after the point and lie within 9; probabilities have 16 bits.
_MOST_ODDS = 9 * 256
# A prediction that is off by less than this teaches too little to be worth the time.
_SLIGHT = 1024
_CHILD, _WAITING, _DENSITY = FIRST["child"], FIRST["waiting"], FIRST["density"]
_MIDDLE = 13
# Room for the spots of the scan and the references; the nodes that wait are listed after them.
_SPOTS = 3 * 216 + 1


def prior() -> Integers:
    stored = np.frombuffer(resources.files(__package__).joinpath("prior.bin").read_bytes(), np.int8)
    # Rows that start on a cache line are summed much faster.
    room = np.empty(stored.size + 16, np.int32)
    weights = room[-room.ctypes.data % 64 // 4 :][: stored.size]
    np.left_shift(stored, WEIGHT_BITS - STORED_BITS, out=weights, dtype=np.int32)
    return weights.reshape(NETWORKS, ROWS, WIDTH)


@functools.cache
def logistic() -> Integers:
    """Without the C library, whose last digit differs from one machine to the next."""
    one, decay = 1 << 48, 280_377_609_773_053  # exp(-1 / 256)
    power, upper = one, []
    for _ in range(_MOST_ODDS + 1):
        upper.append((one << 16) // (one + power))
        power = power * decay >> 48
    return np.array([65536 - p for p in upper[:0:-1]] + upper)


def scratch() -> tuple[Integers, Integers, Integers]:
    return np.empty((2, WIDTH), np.int32), np.empty(1024, np.int64), np.empty(1024, np.int64)


@part
def _predict(weights: Integers, child: int, rows: Integers, count: int, work: Integers) -> int:
    sum_rows(weights, rows, count, work, 0)
    odds = 0
    for unit in range(work.shape[1]):
        work[0, unit] = min(max(work[0, unit] >> 12, 0), 4095)
        odds += work[0, unit] * weights[child, unit]
    return min(max(odds >> WEIGHT_BITS, -_MOST_ODDS), _MOST_ODDS)


@part
def _learn(
    weights: Integers, child: int, rows: Integers, count: int, work: Integers, push: int
) -> None:
    """One step down the gradient. `push` is the error times the rate, with 28 bits."""
    for unit in range(work.shape[1]):
        work[1, unit] = ((push * weights[child, unit] + (1 << 27)) >> 28) * (work[0, unit] > 0)
        weights[child, unit] += (push * work[0, unit] + (1 << 15)) >> 16
    add_to_rows(weights, rows, count, work, 1)


@kernel
def code_nodes(
    first: int,
    masks: Integers,
    near: Integers,
    seen: Integers,
    densities: Integers,
    spot_rows: Integers,
    node_rows: Integers,
    setting_row: int,
    weights: Integers,
    rate: int,
    logistic: Integers,
    state: Integers,
    stream: Integers,
    work: Integers,
    rows: Integers,
    spots: Integers,
) -> None:
    """Codes the children of the nodes from `first` on: reads `masks`, or fills it in.

    `near` has the indices of the 27 nodes around each. For each reference, `seen` has their masks
    and `densities` those of the node's own children.
    """
    for at in range(len(near)):
        node, waiting, known, mask, occupied = first + at, 0, 0, 0, 0
        for n in range(27):
            other = near[at, n]
            if other > node:
                spots[_SPOTS + waiting] = n
                waiting += 1
            elif 0 <= other < node:
                known = _list(spots, known, masks[other], 8 * n)
            for reference in range(len(seen)):
                known = _list(spots, known, seen[reference, at, n], 216 * (reference + 1) + 8 * n)
        for child in range(8):
            bit = 1
            if child < 7 or mask:
                rows[0], rows[1] = setting_row, _CHILD + 4 * child + min(occupied, 3)
                count = 2
                for n in range(node_rows.shape[1]):
                    rows[count] = node_rows[at, n]
                    count += 1
                for reference in range(len(seen)):
                    rows[count] = _DENSITY + DENSITIES * reference + densities[reference, at, child]
                    count += 1
                for n in range(waiting):
                    rows[count] = _WAITING + 27 * child + spots[_SPOTS + n]
                    count += 1
                for n in range(known):
                    rows[count] = spot_rows[child, spots[n]]
                    count += rows[count] >= 0
                chance = logistic[_MOST_ODDS + _predict(weights, child, rows, count, work)]
                bit = code_bit(state, stream, masks[node] >> child & 1, chance)
                error = (bit << 16) - chance
                if abs(error) > _SLIGHT:
                    _learn(weights, child, rows, count, work, error * rate)
            spots[known] = 8 * _MIDDLE + child
            known += bit
            occupied += bit
            mask |= bit << child
        masks[node] = mask


@part
def _list(spots: Integers, count: int, mask: int, first: int) -> int:
    if mask:
        for child in range(8):
            spots[count] = first + child
            count += mask >> child & 1
    return count
