"""Products of short runs of small integers, added to int32 lanes. Every form is exact."""

from functools import reduce
from operator import add

import numpy as np

from rushlight.compiler.dtypes import INT32, DType
from rushlight.compiler.language.memory import Pointer
from rushlight.compiler.language.values import Value, llvm_type, vector
from rushlight.compiler.target import Dot


def _reinterpreted(value: Value, dtype: DType) -> Value:
    lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
    bits = value.function.builder.bitcast(value.llvm, llvm_type(dtype, lanes))
    return Value(value.function, bits, dtype, lanes)


def left_operand(form: Dot, rows: list[Pointer], lanes: int) -> Value:
    """The run at each of `form.rows` addresses, repeated to fill a vector."""
    word = np.dtype(f"i{form.depth * rows[0].dtype.itemsize}")
    runs = vector([row.cast(word).load() for row in rows])
    return _reinterpreted(runs.broadcast(lanes // form.rows), rows[0].dtype)


def dot(form: Dot, total: Value, left: Value, right: Value) -> Value:
    """`total` plus the products. With two rows, its lanes are a row-major 2 by 2 matrix."""
    if form.intrinsic is None:
        products = left.astype(INT32) * right.astype(INT32)
        steps = (products.pick(range(n, products.lanes, form.depth)) for n in range(form.depth))
        return total + reduce(add, steps)
    operands = (total, left, right) if form.accumulates else (left, right)
    result = total.function.call(form.intrinsic, *operands, returns=INT32, lanes=total.lanes)
    return result if form.accumulates else total + result


def by_row(form: Dot, totals: list[Value]) -> list[list[Value]]:
    """The sums of one group of rows, as a list of plain vectors for each row."""
    if form.rows == 1:
        return [totals]
    halves = [_reinterpreted(total, np.dtype(np.int64)) for total in totals]
    pairs = list(zip(halves[::2], halves[1::2], strict=True))
    return [
        [_reinterpreted(vector([a.lane(row), b.lane(row)]), INT32) for a, b in pairs]
        for row in range(form.rows)
    ]
