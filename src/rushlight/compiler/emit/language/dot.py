"""Products of short runs of small integers, added to int32 lanes. Every form is exact."""

from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from rushlight.compiler.dtypes import INT16, INT32, UINT8, DType
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value, intrinsic, llvm_type, vector
from rushlight.compiler.graph.primitives import primitive
from rushlight.compiler.target import Dot

WIDENING_DEPTH = 32
"""The products of bytes and nibbles that a pair of int16 sums can hold."""


def reinterpreted(value: Value, dtype: DType) -> Value:
    lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
    bits = value.function.builder.bitcast(value.llvm, llvm_type(dtype, lanes))
    return Value(value.function, bits, dtype, lanes)


def left_operand(form: Dot, rows: list[Pointer], lanes: int) -> Value:
    """The run at each of `form.rows` addresses, repeated to fill a vector."""
    if form.scalar_sums and not form.by_words:
        return rows[0].load(form.depth)
    word = np.dtype(f"i{form.depth * rows[0].dtype.itemsize}")
    runs = vector([row.cast(word).load() for row in rows])
    return reinterpreted(runs.broadcast(lanes // form.rows), rows[0].dtype)


def right_operand(form: Dot, weights: Pointer, lanes: int) -> Value:
    """A run for each of the columns that one instruction takes."""
    if form.by_words:
        return weights.cast(INT32).load()
    return weights.load(lanes // form.rows * form.depth).astype(np.dtype(form.right))


def packed_place(form: Dot, place: Any) -> Any:
    """Where a run's weight is packed, and equally which weight is packed there."""
    return place // 2 + place % 2 * 2 if form.by_words else place


def nibbles(form: Dot, pairs: Value, half: int) -> Value:
    """The low (0) or high (1) half of each byte of a right operand."""
    return (pairs >> 4 if half else pairs) & (0x0F0F_0F0F if form.by_words else 15)


def _scalar_dot(form: Dot, total: Value, left: Value, right: Value) -> Value:
    call = partial(total.function.call, returns=INT32)
    assert form.intrinsic is not None
    if not form.by_words:
        signed = adding = in_order = total.function.constant(0, INT32)
        return call(form.intrinsic, signed, adding, in_order, total, left, right)
    pairs = reinterpreted(left, INT32)
    for number, word in enumerate((right, intrinsic("fshr", right, right, 8))):
        total = call(form.intrinsic, pairs.lane(number), call("llvm.arm.sxtb16", word), total)
    return total


def opening(form: Dot, starts: list[Value], lanes: int) -> Value:
    """Sums that begin at an int32 for each of `form.rows` rows, or at `as_start` of it."""
    if form.rows > 1:
        return vector([start for start in starts for _ in range(lanes // form.rows)])
    spread = starts[0].broadcast(lanes)
    return reinterpreted(spread, INT16) if form.widening else spread


@primitive()
def as_start(start: Value) -> Value:
    """A pair of int16 sums gets half of an even start each, so that neither overflows."""
    return ((start >> 1) & 0xFFFF) * 0x10001


def dot(form: Dot, total: Value, left: Value, right: Value) -> Value:
    """`total` plus the products. With two rows, its lanes are a row-major 2 by 2 matrix."""
    if form.intrinsic is None:
        products = left.astype(INT32) * right.astype(INT32)
        steps = (products.pick(range(n, products.lanes, form.depth)) for n in range(form.depth))
        return total + reduce(add, steps)
    if form.scalar_sums:
        return _scalar_dot(form, total, left, right)
    if right.dtype == UINT8:  # an instruction takes its unsigned operand first
        left, right = right, left
    operands = (total, left, right) if form.accumulates else (left, right)
    result = total.function.call(form.intrinsic, *operands, returns=total.dtype, lanes=total.lanes)
    return result if form.accumulates else total + result


def by_row(form: Dot, totals: list[Value]) -> list[list[Value]]:
    """The sums of one group of rows, as a list of plain vectors for each row."""
    if form.scalar_sums:
        lanes = totals[0].function.target.lanes
        return [[vector(totals[first : first + lanes]) for first in range(0, len(totals), lanes)]]
    if form.widening:
        function, lanes = totals[0].function, totals[0].lanes
        ones = function.constant(1, INT16, lanes)
        totals = [
            function.call(form.widening, each, ones, returns=INT32, lanes=lanes // 2)
            for each in totals
        ]
    if form.rows == 1:
        return [totals]
    halves = [reinterpreted(total, np.dtype(np.int64)) for total in totals]
    pairs = list(zip(halves[::2], halves[1::2], strict=True))
    return [
        [reinterpreted(vector([a.lane(row), b.lane(row)]), INT32) for a, b in pairs]
        for row in range(form.rows)
    ]
