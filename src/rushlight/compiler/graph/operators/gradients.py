"""The gradients of the normalisation layers and of adaptive pooling."""

from collections.abc import Sequence

from rushlight.compiler.dtypes import is_float, working_type
from rushlight.compiler.graph.expression import Expr, as_expr, cast, where
from rushlight.compiler.graph.index import Index, ceil_divide, minimum, prod
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import multiply
from rushlight.compiler.graph.operators.conditions import require, require_same_shape
from rushlight.compiler.graph.operators.reductions import averaged, sum_over, summed
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, replaced, reshape


def _through_standardising(
    x: Tensor, gradient: Tensor, mean: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The standardised rows of a matrix, and the gradient of the matrix given theirs."""
    dtype = working_type(x.dtype)
    mean, scale = (converted(reshape(each, x.shape[:1]), dtype) for each in (mean, scale))
    standard = compute(x.shape, dtype, lambda n, k: (x[n, k] - mean[n]) * scale[n])

    def element(n: Index, k: Index) -> Expr:
        shift = averaged(x.shape[1:], lambda r: gradient[n, r])
        slope = averaged(x.shape[1:], lambda r: gradient[n, r] * standard[n, r])
        return (gradient[n, k] - shift - standard[n, k] * slope) * scale[n]

    return standard, compute(x.shape, x.dtype, element)


def _norm_backward(
    gradient: Tensor,
    x: Tensor,
    statistics: tuple[Tensor, Tensor],
    weight: Tensor | None,
    rows: Sequence[Index],
    shared: list[int],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """`x` is standardised as a matrix of shape `rows`, and has one weight along `shared`."""
    require(len(wanted) == 3, "it has three gradients")
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    require_same_shape(gradient.shape, x.shape, "the gradient and the input")
    outer = converted(gradient, working_type(x.dtype))
    inner = outer if weight is None else multiply(outer, converted(weight, outer.dtype))
    standard, to_input = _through_standardising(reshape(x, rows), reshape(inner, rows), *statistics)
    shares = (multiply(outer, reshape(standard, x.shape)), outer)
    results = [reshape(to_input, x.shape), *(sum_over(s, shared) if shared else s for s in shares)]
    return [result if want else None for result, want in zip(results, wanted, strict=True)]


@operator("native_layer_norm_backward.out")
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[Index],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    outer = max(x.rank - len(shape), 0)
    require_same_shape(x.shape[outer:], shape, "the input's last axes and the normalised shape")
    rows = prod(x.shape[:outer]), prod(shape)
    return _norm_backward(gradient, x, (mean, scale), weight, rows, list(range(outer)), wanted)


@operator("native_group_norm_backward.out")
def group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: Index,
    channels: Index,
    area: Index,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    require(groups > 0 and x.rank >= 2, "it takes a batch, channels and at least one group")
    weight = weight and reshape(weight, (channels,) + (1,) * (x.rank - 2))
    rows = batch * groups, channels // groups * area
    return _norm_backward(gradient, x, (mean, scale), weight, rows, [0, *range(2, x.rank)], wanted)


def _spread(gradient: Tensor, dim: int, length: Index) -> Tensor:
    """Along one axis, share each window's gradient among the elements that it averaged."""
    count = gradient.shape[dim]

    def element(*i: Index) -> Expr:
        def share(step: Index) -> Expr:
            candidate = i[dim] * count // length + step
            window = minimum(candidate, count - 1)
            start, end = window * length // count, ceil_divide((window + 1) * length, count)
            covers = (as_expr(candidate) < count) & (as_expr(start) <= i[dim])
            value = gradient[replaced(i, dim, window)]
            return where(covers, value / cast(as_expr(end - start), value.dtype), 0)

        return summed([minimum(count // length + 2, count)], share)

    return compute(replaced(gradient.shape, dim, length), working_type(gradient.dtype), element)


@operator("_adaptive_avg_pool2d_backward.out")
def adaptive_average_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    require(x.rank >= 3, f"it takes pictures, not rank {x.rank}")
    require_same_shape(gradient.shape[:-2], x.shape[:-2], "the gradient's and the input's planes")
    for dim in (x.rank - 1, x.rank - 2):
        gradient = _spread(gradient, dim, x.shape[dim])
    return converted(gradient, x.dtype)
