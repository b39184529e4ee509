"""Sums of rows of C-ordered int32 arrays, as vector instructions.

numba's own loops check for overlap at every row, which takes longer than the sum.
"""

from collections.abc import Callable
from typing import Any

from moorage.lidar.codec.compiled import cgutils, intrinsic, ir, numba
from moorage.lidar.codec.values import Integers

WIDTH = 32


def _row(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    vector = ir.VectorType(context.get_value_type(numba.int32), WIDTH)
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index])


def _listed(context: Any, builder: Any, kinds: Any, args: Any, n: Any) -> Any:
    rows = context.make_array(kinds[1])(context, builder, args[1]).data
    return _row(context, builder, kinds[0], args[0], builder.load(builder.gep(rows, [n])))


def _sum_rows(_: Any, table: Any, rows: Any, count: Any, work: Any, row: Any) -> Any:
    """work[row] = table[rows[:count]].sum(axis=0)"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = _row(context, builder, work, args[3], args[4])
        total = cgutils.alloca_once(builder, target.type.pointee, zfill=True)
        with cgutils.for_range(builder, args[2]) as loop:
            term = builder.load(
                _listed(context, builder, signature.args, args, loop.index), align=4
            )
            builder.store(builder.add(builder.load(total), term), total)
        builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    return numba.void(table, rows, numba.int64, work, numba.int64), generate


def _add_to_rows(_: Any, table: Any, rows: Any, count: Any, work: Any, row: Any) -> Any:
    """for at in rows[:count]: table[at] += work[row]"""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        term = builder.load(_row(context, builder, work, args[3], args[4]), align=4)
        with cgutils.for_range(builder, args[2]) as loop:
            target = _listed(context, builder, signature.args, args, loop.index)
            builder.store(builder.add(builder.load(target, align=4), term), target, align=4)
        return context.get_dummy_value()

    return numba.void(table, rows, numba.int64, work, numba.int64), generate


_Operation = Callable[[Integers, Integers, int, Integers, int], None]
sum_rows: _Operation = intrinsic(_sum_rows)
add_to_rows: _Operation = intrinsic(_add_to_rows)
