"""Operators that combine elements along dimensions."""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT8,
    UINT64,
    DType,
    is_float,
    working_type,
)
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import (
    GREATEST,
    LEAST,
    PROD,
    SUM,
    Expr,
    Reducer,
    as_expr,
    cast,
    reduce,
    where,
)
from rushlight.compiler.graph.index import Index, flatten, prod, upper
from rushlight.compiler.graph.method import Routine, Tensor, compute, private
from rushlight.compiler.graph.operators.conditions import dimension, dimensions, require
from rushlight.compiler.graph.operators.elementwise import Scalar, dtype_named
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, moved
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.primitives.language import Pointer, Value, variable

Dims = Sequence[int] | int | None
Element = Callable[..., Expr]

# A longer float32 sum could lose more than 1e-4 to rounding.
_LONGEST_FLOAT32_SUM = 1 << 13


def summed(extents: Sequence[Index], element: Element) -> Expr:
    result = reduce(SUM, extents, element)
    if result.dtype == FLOAT32 and upper(prod(extents)) > _LONGEST_FLOAT32_SUM:
        return cast(reduce(SUM, extents, lambda *r: cast(element(*r), FLOAT64)), FLOAT32)
    return result


def averaged(extents: Sequence[Index], element: Element) -> Expr:
    return summed(extents, element) / prod(extents)


def squared_deviation(extents: Sequence[Index], element: Element) -> Expr:
    """The sum of squared distances from the mean."""
    mean = averaged(extents, element)

    def square(*r: Index) -> Expr:
        return (element(*r) - mean) * (element(*r) - mean)

    return summed(extents, square)


def along(
    x: Tensor,
    dims: Dims,
    keepdim: bool,
    dtype: DType,
    combine: Callable[[Sequence[Index], Element], Expr],
) -> Tensor:
    """Each result is `combine(extents, element)`, where `element` reads along `dims`."""
    reduced = dimensions(dims, x.rank)
    shown = [dim for dim in range(x.rank) if keepdim or dim not in reduced]

    def result(*i: Index) -> Expr:
        def element(*r: Index) -> Expr:
            at = dict(zip(shown, i, strict=True)) | dict(zip(reduced, r, strict=True))
            return x[[at[dim] for dim in range(x.rank)]]

        return combine([x.shape[dim] for dim in reduced], element)

    return compute([1 if dim in reduced else x.shape[dim] for dim in shown], dtype, result)


def _accumulated(x: Tensor, dtype: int | None) -> Tensor:
    """`x` in the type asked for. By default, integers add up as int64."""
    return converted(x, dtype_named(dtype, x.dtype if is_float(x.dtype) else INT64))


@operator("sum.IntList_out")
def sum_over(x: Tensor, dims: Dims, keepdim: bool = False, dtype: int | None = None) -> Tensor:
    x = _accumulated(x, dtype)
    return along(
        x, dims, keepdim, x.dtype, partial(reduce, GREATEST) if x.dtype == BOOL else summed
    )


@operator("mean.out")
def mean_over(x: Tensor, dims: Dims, keepdim: bool = False, dtype: int | None = None) -> Tensor:
    x = _accumulated(x, dtype)
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    return along(x, dims, keepdim, x.dtype, averaged)


@operator("prod.int_out")
def prod_over(x: Tensor, dims: Dims, keepdim: bool = False, dtype: int | None = None) -> Tensor:
    x = _accumulated(x, dtype)
    return along(x, dims, keepdim, x.dtype, partial(reduce, PROD))


def _over_all(reduction: Callable[..., Tensor], x: Tensor, dtype: int | None) -> Tensor:
    return reduction(x, None, dtype=dtype)


operator("sum.out")(partial(_over_all, sum_over))
operator("mean.dtype_out")(partial(_over_all, mean_over))
operator("prod.out")(partial(_over_all, prod_over))


@operator("var.correction_out")
def variance(x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool) -> Tensor:
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")

    def spread(extents: Sequence[Index], element: Element) -> Expr:
        count = as_expr(prod(extents), working_type(x.dtype))
        lost = as_expr(1 if correction is None else correction, count.dtype)
        freedom = maths.maximum(count - lost, 0)
        return squared_deviation(extents, element) / freedom

    return along(x, dims, keepdim, x.dtype, spread)


@operator("var_mean.correction_out")
def variance_and_mean(
    x: Tensor, dims: Dims, correction: Scalar | None, keepdim: bool
) -> list[Tensor]:
    return [variance(x, dims, correction, keepdim), mean_over(x, dims, keepdim)]


@operator("var.out")
def biased_or_not(x: Tensor, dims: Dims, unbiased: bool, keepdim: bool) -> Tensor:
    return variance(x, dims, int(unbiased), keepdim)


def extreme(reducer: Reducer, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    for dim in dimensions(dims, x.rank):
        require(as_expr(x.shape[dim]) > 0, f"axis {dim} is empty, so it has no extreme")
    return along(x, dims, keepdim, x.dtype, partial(reduce, reducer))


def extreme_index(reducer: Reducer, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    def first(extents: Sequence[Index], element: Element) -> Expr:
        require(as_expr(prod(extents)) > 0, "an empty axis has no extreme")
        best = reduce(reducer, extents, element)

        def position(*r: Index) -> Expr:
            found = element(*r).eq(best) | element(*r).ne(element(*r))
            return where(found, flatten(r, extents), prod(extents))

        return reduce(LEAST, extents, position)

    return along(x, dim, keepdim, INT64, first)


def extreme_and_index(reducer: Reducer, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [extreme(reducer, x, dim, keepdim), extreme_index(reducer, x, dim, keepdim)]


def truth(reducer: Reducer, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    dtype = UINT8 if x.dtype == UINT8 else BOOL
    if dims == []:
        return converted(converted(x, BOOL), dtype)
    return along(converted(x, BOOL), dims, keepdim, dtype, partial(reduce, reducer))


for _name, _test, _reducer in (("max", "any", GREATEST), ("min", "all", LEAST)):
    operator(f"a{_name}.out", f"{_name}.unary_out")(partial(extreme, _reducer))
    operator(f"arg{_name}.out")(partial(extreme_index, _reducer))
    operator(f"{_name}.dim_{_name}")(partial(extreme_and_index, _reducer))
    operator(f"{_test}.out", f"{_test}.dims_out", f"{_test}.all_out")(partial(truth, _reducer))


_PARITY = Reducer("parity", SUM.identity, primitives.xor)


@operator("hash_tensor.out")
def hashed(x: Tensor, dims: Dims, keepdim: bool, mode: int) -> Tensor:
    require(mode == 0, f"there is no mode {mode}")
    wide = converted(x, FLOAT64 if is_float(x.dtype) else INT64)
    bits = compute(x.shape, UINT64, lambda *i: primitives.bitcast(wide[i], UINT64))
    return along(bits, dims, keepdim, UINT64, partial(reduce, _PARITY))


def by_rows(
    function: Callable[..., None], length: Index, dtype: DType, *arguments: object, sweeps: int = 1
) -> Tensor:
    """Call `function(result, *rows, *others)` for each row of the tensors among the arguments.

    The tensors differ only in their last dimension, and so does the result, whose rows have
    `length` elements. Rows arrive as pointers, and sizes as values.
    """
    rows = tuple(private(each, row_major=True) for each in arguments if isinstance(each, Tensor))
    others = tuple(each for each in arguments if not isinstance(each, Tensor))
    shape = (*rows[0].shape[:-1], length)
    return Tensor(shape, dtype, Routine(function, rows, others, sweeps), row_major=True)


def _scan(result: Pointer, row: Pointer, length: Value, reducer: Reducer) -> None:
    dtype = FLOAT64 if is_float(row.dtype) else row.dtype
    running = variable(row.function.constant(reducer.identity(dtype), dtype))
    with row.function.loop(0, length) as i:
        running.set(reducer.combine(running.get(), row[i].astype(dtype)))
        result[i] = running.get().astype(row.dtype)


def cumulative(reducer: Reducer, x: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    x, dim = _accumulated(x, dtype), dimension(dim, x.rank)
    if not x.shape:
        return x
    wide, length = converted(x, working_type(x.dtype)), x.shape[dim]
    scanned = by_rows(_scan, length, wide.dtype, moved(wide, dim, -1), length, reducer)
    return converted(moved(scanned, -1, dim), x.dtype)


operator("cumsum.out")(partial(cumulative, SUM))
operator("cumprod.out")(partial(cumulative, PROD))
