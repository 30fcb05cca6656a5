"""Operators that count: how many elements they give or take depends on data."""

from rushlight.compiler.dtypes import BOOL, INT64
from rushlight.compiler.graph.expression import LEAST, SUM, as_expr, reduce, where
from rushlight.compiler.graph.index import Index, flatten, maximum, prod, upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import checked_index, counted, require
from rushlight.compiler.graph.operators.elementwise import broadcast_shape
from rushlight.compiler.graph.operators.reductions import by_rows, cumulative, sum_over
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.views import converted, expand, require_sizes, reshape
from rushlight.compiler.graph.primitives.language import Pointer, Value, variable
from rushlight.compiler.graph.primitives.maths import at_least, at_most


def _flat(x: Tensor) -> Tensor:
    return reshape(x, [x.count])


def _repeat_positions(result: Pointer, repeats: Pointer, length: Value, count: Value) -> None:
    """Constant repeats are expanded at load, before the checks on them have run."""
    code = repeats.function
    start = variable(code.constant(0))
    with code.loop(0, length) as position:
        times = at_most(at_least(repeats[position].astype(INT64), 0), count - start.get())
        end = start.get() + times
        with code.loop(start.get(), end) as place:
            result[place] = position
        start.set(end)


def _repeated_positions(repeats: Tensor, count: Index) -> Tensor:
    """Each position as often as `repeats` says, which must add up to `count`."""
    return by_rows(_repeat_positions, count, INT64, repeats, repeats.shape[0], count)


def _true_positions(mask: Tensor) -> Tensor:
    flat = _flat(converted(mask, BOOL))
    return _repeated_positions(flat, counted(sum_over(flat, None)[()], upper(mask.count)))


@operator("nonzero.out")
def nonzero(x: Tensor) -> Tensor:
    positions = _true_positions(x)

    def coordinate(n: Index, axis: Index) -> object:
        result, rest = as_expr(0), positions[n]
        for dim in reversed(range(x.rank)):
            size = maximum(x.shape[dim], 1)
            result, rest = (
                where(as_expr(axis).eq(dim), rest - rest / size * size, result),
                rest / size,
            )
        return result

    return compute((*positions.shape, x.rank), INT64, coordinate)


@operator("masked_select.out")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shape(x, mask)
    positions, source = _true_positions(expand(mask, shape)), _flat(expand(x, shape))
    length = maximum(source.count, 1)
    return compute(positions.shape, x.dtype, lambda n: source[checked_index(positions[n], length)])


@operator("masked_scatter.out")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shape(x, mask)
    x, mask, supply = expand(x, shape), converted(expand(mask, shape), BOOL), _flat(source)
    require(source.dtype == x.dtype, f"a tensor of {x.dtype} cannot take {source.dtype}")
    require(sum_over(mask, None)[()] <= supply.count, "the mask takes more than the source has")
    if supply.count == 0:
        return x
    taken = cumulative(SUM, _flat(mask), 0)

    def element(*i: Index) -> object:
        position = where(mask[i], taken[flatten(i, shape)] - 1, 0)
        return where(mask[i], supply[checked_index(position, supply.count)], x[i])

    return compute(shape, x.dtype, element)


@operator("repeat_interleave.Tensor_out")
def repeat_interleave(repeats: Tensor, size: Index | None, *, out: Declared) -> Tensor:
    require(repeats.rank <= 1 and repeats.dtype.kind == "i", "it takes a vector of integers")
    wide, most = _flat(converted(repeats, INT64)), prod(out.bounds)
    # A bound on each keeps their sum from wrapping.
    fitting = compute((), BOOL, lambda: reduce(LEAST, wide.shape, lambda n: wide[n] >= 0))
    bounded = compute((), BOOL, lambda: reduce(LEAST, wide.shape, lambda n: wide[n] <= most))
    require(fitting[()], "a repeat count cannot be negative")
    require(bounded[()], f"the repeats exceed the program's bound of {most}")
    total = sum_over(wide, None)[()]
    if size is None:
        size = counted(total, upper(most))
    else:
        require_sizes([size])
        require(total.eq(size), "the repeats must add up to {}", size)
    return converted(_repeated_positions(wide, size), repeats.dtype)
