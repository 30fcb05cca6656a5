"""Softmax and the normalisation layers."""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.dtypes import FLOAT32, is_float, working_type
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import GREATEST_NUMBER, Expr, as_expr, cast, reduce, where
from rushlight.compiler.graph.index import Index, prod
from rushlight.compiler.graph.method import Shape, Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    dimension,
    require,
    require_equal,
    require_same_shape,
)
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.reductions import (
    Element,
    averaged,
    mean_over,
    squared_deviation,
    summed,
    variance,
)
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, replaced, reshape
from rushlight.compiler.graph.primitives import maths


def _softmax_parts(own: Expr, extents: Shape, row: Element) -> tuple[Expr, Expr]:
    """An element less its row's maximum, and the sum of the exponentials of such."""
    top = reduce(GREATEST_NUMBER, extents, row)
    return own - top, summed(extents, lambda *r: maths.exp_of_nonpositive(row(*r) - top))


def softmax_element(own: Expr, extents: Shape, row: Element) -> Expr:
    shifted, total = _softmax_parts(own, extents, row)
    return maths.exp_of_nonpositive(shifted) * (1 / total)


def _log_softmax_element(own: Expr, extents: Shape, row: Element) -> Expr:
    shifted, total = _softmax_parts(own, extents, row)
    return shifted - maths.log(total)


def _require_float(x: Tensor) -> None:
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")


def _across(element: Callable[..., Expr], x: Tensor, dim: int, to_float32: bool) -> Tensor:
    _require_float(x)
    dim = dimension(dim, x.rank)
    return compute(
        x.shape,
        FLOAT32 if to_float32 else x.dtype,
        lambda *i: element(x[i], x.shape[dim : dim + 1], lambda *r: x[replaced(i, dim, *r)]),
    )


softmax = operator("_softmax.out")(partial(_across, softmax_element))
log_softmax = operator("_log_softmax.out")(partial(_across, _log_softmax_element))


def _moments(x: Tensor, outer: Shape, epsilon: float) -> tuple[Expr, Expr]:
    """The mean and the reciprocal deviation of the elements whose index starts with `outer`."""
    extents = x.shape[len(outer) :]

    def element(*r: Index) -> Expr:
        return x[*outer, *r]

    spread = squared_deviation(extents, element) / prod(extents)
    return averaged(extents, element), 1 / maths.sqrt(spread + epsilon)


def _affine(value: Expr, weight: Tensor | None, bias: Tensor | None, at: Shape) -> Expr:
    if weight is not None:
        value = value * cast(weight[at], value.dtype)
    return value if bias is None else value + cast(bias[at], value.dtype)


def _require_parameters(shape: Sequence[Index], *parameters: Tensor | None) -> None:
    for parameter in parameters:
        if parameter is not None:
            require_same_shape(parameter.shape, shape, "a parameter and what it applies to")


def _standardised(x: Tensor, outer: int, epsilon: float, i: Shape) -> Expr:
    mean, scale = _moments(x, i[:outer], epsilon)
    return (x[i] - mean) * scale


def _statistics(x: Tensor, outer: int, epsilon: float, shape: Shape) -> list[Tensor]:
    dtype = working_type(x.dtype)
    return [
        compute(shape, dtype, lambda *i, n=n: _moments(x, i[:outer], epsilon)[n]) for n in range(2)
    ]


@operator("native_layer_norm.out")
def layer_norm(
    x: Tensor, shape: Sequence[Index], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    _require_float(x)
    outer = max(x.rank - len(shape), 0)
    require_same_shape(x.shape[outer:], shape, "the input's last axes and the normalised shape")
    _require_parameters(shape, weight, bias)
    result = compute(
        x.shape,
        x.dtype,
        lambda *i: _affine(_standardised(x, outer, epsilon, i), weight, bias, i[outer:]),
    )
    return [result, *_statistics(x, outer, epsilon, x.shape[:outer] + (1,) * len(shape))]


@operator("native_group_norm.out")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Index,
    channels: Index,
    area: Index,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    _require_float(x)
    require(groups > 0 and x.rank >= 2, "it takes a batch, channels and at least one group")
    require_equal(x.shape[1], channels // groups * groups, "the channels and whole groups of them")
    _require_parameters(x.shape[1:2], weight, bias)
    width = x.shape[1] // groups
    grouped = reshape(x, replaced(x.shape, 1, groups, width))
    result = compute(
        grouped.shape,
        x.dtype,
        lambda *i: _affine(
            _standardised(grouped, 2, epsilon, i), weight, bias, (i[1] * width + i[2],)
        ),
    )
    return [reshape(result, x.shape), *_statistics(grouped, 2, epsilon, grouped.shape[:2])]


@operator("_native_batch_norm_legit_no_training.out")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    spread: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    _require_float(x)
    require(x.rank >= 2, "it takes a batch and channels")
    channels, dtype = x.shape[1:2], working_type(x.dtype)
    _require_parameters(channels, weight, bias, mean, spread)

    def scale_or_shift(which: Index, c: Index) -> Expr:
        scale = _affine(1 / maths.sqrt(cast(spread[c], dtype) + epsilon), weight, None, (c,))
        shift = _affine(-cast(mean[c], dtype) * scale, None, bias, (c,))
        return where(as_expr(which).eq(0), scale, shift)

    # A tensor of its own, so that it folds when the statistics are constant.
    factors = compute((2, *channels), dtype, scale_or_shift)
    result = compute(
        x.shape,
        x.dtype,
        lambda *i: primitives.multiply_add(x[i], factors[0, i[1]], factors[1, i[1]]),
    )
    return [result, filled((0,), 0, dtype), filled((0,), 0, dtype)]


@operator("_native_batch_norm_legit.no_stats_out")
def batch_norm_by_batch(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    require(x.rank >= 2, "it takes a batch and channels")
    wide, dims = converted(x, working_type(x.dtype)), [0, *range(2, x.rank)]
    mean, spread = mean_over(wide, dims), variance(wide, dims, 0, False)
    scale = compute(spread.shape, wide.dtype, lambda c: 1 / maths.sqrt(spread[c] + epsilon))
    return [batch_norm(x, weight, bias, mean, spread, momentum, epsilon)[0], mean, scale]


@operator("_native_batch_norm_legit.out")
def batch_norm_with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    spread: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    # An exporter writes the updates of running statistics as operators of their own.
    require(not training, "it cannot update running statistics in place")
    return batch_norm(x, weight, bias, mean, spread, momentum, epsilon)
