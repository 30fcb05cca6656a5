"""Sorting, selecting the extremes, and searching what is sorted."""

from functools import partial

from rushlight.compiler.dtypes import FLOAT64, INT32, INT64, is_float, working_type
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Expr, cast, where
from rushlight.compiler.graph.index import Index, maximum
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    dimension,
    require,
    require_at_most,
    require_same_shape,
)
from rushlight.compiler.graph.operators.elementwise import Argument, common_type, elementwise
from rushlight.compiler.graph.operators.indexing import gather
from rushlight.compiler.graph.operators.reductions import by_rows
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, moved, require_sizes, reshape
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.primitives.language import Pointer, Value, variable


def _key(value: Expr) -> Expr:
    """An integer in the value's order. NaN is the greatest, and the two zeros are equal."""
    if not is_float(value.dtype):
        return cast(value, INT64)
    size = primitives.bitcast(abs(cast(value, FLOAT64)), INT64)
    return where(value.ne(value), (1 << 63) - 1, where(value < 0, -size, size))


def _heap_sort(heap: Pointer, keys: Pointer, length: Value, count: Value, width: Value) -> None:
    """The positions of the `count` least items of `width` keys, in order. Ties keep theirs."""
    code = keys.function

    def precedes(a: Value, b: Value) -> Value:
        def decided(k: Value | int, tie: Value) -> Value:
            left, right = keys[a * width + k], keys[b * width + k]
            return (left < right) | (left.eq(right) & tie)

        if width.literal == 1:
            return decided(0, a < b)
        verdict = variable(a < b)
        with code.loop(1, width + 1) as back:
            verdict.set(decided(width - back, verdict.get()))
        return verdict.get()

    def sink(item: Value, start: Value, size: Value) -> None:
        hole = variable(start)
        with code.forever() as placed:
            left = hole.get() * 2 + 1
            with code.when(left >= size):
                code.jump(placed)
            right = maths.at_most(left + 1, size - 1)
            child = primitives.where(precedes(heap[left], heap[right]), right, left)
            with code.when(precedes(heap[child], item)):
                code.jump(placed)
            heap[hole.get()] = heap[child]
            hole.set(child)
        heap[hole.get()] = item

    top = code.constant(0)
    with code.when(count > 0):
        with code.loop(1, count + 1) as back:
            sink(count - back, count - back, count)
        with code.loop(count, length) as position, code.when(precedes(position, heap[0])):
            sink(position, top, count)
        with code.loop(1, count) as back:
            last = heap[count - back]
            heap[count - back] = heap[0]
            sink(last, top, count - back)


def ranking(x: Tensor, count: Index, descending: bool = False, width: Index = 1) -> Tensor:
    """In each row, the positions of the `count` items, of `width` elements, that sort first."""
    keys = compute(x.shape, INT64, lambda *i: ~_key(x[i]) if descending else _key(x[i]))
    return by_rows(_heap_sort, count, INT64, keys, x.shape[-1] // maximum(width, 1), count, width)


@operator("topk.values")
def top(x: Tensor, count: Index, dim: int, largest: bool, ordered: bool = True) -> list[Tensor]:
    dim = dimension(dim, x.rank)
    require_sizes([count])
    require_at_most(count, x.shape[dim] if x.shape else 1, "it cannot take {} elements of {}")
    if not x.shape:
        return [x, compute((), INT64, lambda: 0)]
    positions = moved(ranking(moved(x, dim, -1), count, largest), -1, dim)
    return [gather(x, dim, positions), positions]


@operator("sort.values")
def sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return top(x, x.shape[dimension(dim, x.rank)] if x.shape else 1, dim, descending)


@operator("sort.values_stable")
def stable_sort(x: Tensor, stable: bool | None, dim: int, descending: bool) -> list[Tensor]:
    return sort(x, dim, descending)


def _bisect(
    right: bool, result: Pointer, edges: Pointer, wanted: Pointer, length: Value, count: Value
) -> None:
    code = edges.function
    with code.loop(0, count) as n:
        low, high = variable(code.constant(0)), variable(length)
        with code.forever() as found:
            with code.when(low.get() >= high.get()):
                code.jump(found)
            middle = (low.get() + high.get()) >> 1
            before = edges[middle] > wanted[n] if right else edges[middle] >= wanted[n]
            low.set(primitives.where(before, low.get(), middle + 1))
            high.set(primitives.where(before, middle, high.get()))
        result[n] = low.get()


def _bisect_left(*arguments: Pointer | Value) -> None:
    _bisect(False, *arguments)  # type: ignore[arg-type]


def _bisect_right(*arguments: Pointer | Value) -> None:
    _bisect(True, *arguments)  # type: ignore[arg-type]


@operator("searchsorted.Tensor_out", "searchsorted.Scalar_out")
def search_sorted(
    edges: Tensor,
    wanted: Argument,
    narrow: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    require(edges.rank > 0, "the boundaries cannot be a scalar")
    require(side in (None, "left", "right"), f"there is no side {side!r}")
    common = common_type(edges, wanted)
    edges = edges if sorter is None else gather(edges, -1, sorter)
    comparable = partial(converted, dtype=working_type(common))
    wanted = comparable(elementwise(lambda v: v, wanted, dtype=common))
    rows = reshape(wanted, [wanted.count]) if edges.rank == 1 else wanted
    require_same_shape(rows.shape[:-1], edges.shape[:-1], "the values' and boundaries' batches")
    routine = _bisect_right if right or side == "right" else _bisect_left
    length, count = edges.shape[-1], rows.shape[-1]
    found = by_rows(
        routine, count, INT64, comparable(converted(edges, common)), rows, length, count
    )
    return converted(reshape(found, wanted.shape), INT32 if narrow else INT64)


@operator("bucketize.Tensor_out", "bucketize.Scalar_out")
def bucketize(x: Argument, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    require(edges.rank == 1, f"the boundaries must be a vector, not of rank {edges.rank}")
    return search_sorted(edges, x, narrow, right)
