"""Convolution in any number of dimensions, its transpose and its gradients."""

from collections.abc import Sequence
from dataclasses import replace

from rushlight.compiler.dtypes import DType, working_type
from rushlight.compiler.graph.expression import DOT, Expr, reduce
from rushlight.compiler.graph.index import Index, flatten, prod, unflatten, upper
from rushlight.compiler.graph.method import Assembly, Tensor, compute
from rushlight.compiler.graph.operators.conditions import require, require_equal, require_same_shape
from rushlight.compiler.graph.operators.joining import padded
from rushlight.compiler.graph.operators.reductions import sum_over
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, flip, moved, require_sizes, reshape
from rushlight.compiler.graph.operators.windows import (
    Window,
    channels_first,
    channels_last,
    for_each,
    positions,
    sum_of_covering,
    windows_of,
)

# With fewer channels than this, as in a picture, reading planes costs less than interleaving them.
_INTERLEAVED_CHANNELS = 8


def _with_margins(x: Tensor, windows: Sequence[Window], interleave: bool = False) -> Tensor:
    """The channels-last input, padded so that no kernel has edges to mind."""
    result = padded(channels_last(x), [(0, 0), *((w.padding, w.padding) for w in windows), (0, 0)])
    if isinstance(result.definition, Assembly):
        result.row_major = interleave or upper(x.shape[1]) >= _INTERLEAVED_CHANNELS
    return result


def _forward(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The channels-last sums."""
    filters, channels = weight.shape[:2]
    require_equal(x.shape[1], channels * groups, "the input's channels and those of the weights")
    require_equal(filters // groups * groups, filters, "whole groups of filters and their count")
    sizes = weight.shape[2:]
    outer = (x.shape[0], *(w.count(n) for w, n in zip(windows, x.shape[2:], strict=True)))
    source = _with_margins(x, windows, interleave=channels == 1 and filters == groups)

    def element(n: Index, *rest: Index) -> Expr:
        *at, group, column = rest

        def factors(*depth: Index) -> tuple[Expr, Expr]:
            *taps, channel = depth
            return (
                source[n, *positions(windows, at, taps), group * channels + channel],
                weight[group * (filters // groups) + column, channel, *taps],
            )

        return reduce(DOT, (*sizes, channels), factors)

    sums = compute((*outer, groups, filters // groups), working_type(x.dtype), element)
    return reshape(sums, (*outer, filters))


def _transposed(
    x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, lengths: Sequence[Index]
) -> Tensor:
    """The channels-last sums: every tap's product in one matrix, then gathered where they land."""
    require_equal(x.shape[1], weight.shape[0], "the input's channels and those of the weights")
    channels, filters, sizes = x.shape[1] // groups, weight.shape[1], weight.shape[2:]
    require_equal(channels * groups, x.shape[1], "whole groups of channels and their count")
    require_sizes(lengths)
    batch, counts = x.shape[0], x.shape[2:]
    if all(_is_plain(*each) for each in zip(windows, counts, lengths, strict=True)):
        swapped = moved(reshape(weight, (groups, channels, filters, *sizes)), 1, 2)
        mirrored = flip(reshape(swapped, (groups * filters, channels, *sizes)), range(2, x.rank))
        full = [replace(w, padding=upper(w.span) - 1 - w.padding) for w in windows]
        return _forward(x, mirrored, full, groups)

    def products(n: Index, *rest: Index) -> Expr:
        *at, group, column = rest
        *taps, number = unflatten(column, (*sizes, filters))
        first = group * channels
        return reduce(
            DOT, [channels], lambda c: (x[n, first + c, *at], weight[first + c, number, *taps])
        )

    dtype = working_type(x.dtype)
    spread = compute((batch, *counts, groups, prod(sizes) * filters), dtype, products)

    def gathered(n: Index, *rest: Index) -> Expr:
        *point, group, number = rest
        return sum_of_covering(
            windows,
            counts,
            point,
            lambda at, taps: spread[n, *at, group, flatten((*taps, number), (*sizes, filters))],
        )

    sums = compute((batch, *lengths, groups, filters), dtype, gathered)
    return reshape(sums, (batch, *lengths, groups * filters))


def _is_plain(window: Window, count: Index, length: Index) -> bool:
    """Whether the transpose is an ordinary convolution with mirrored weights."""
    fits = isinstance(window.span, int) and window.padding < window.span
    return fits and window.stride == 1 and length == count + window.span - 1 - 2 * window.padding


def _finished(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    if bias is None:
        return channels_first(converted(sums, dtype))
    require_same_shape(bias.shape, sums.shape[-1:], "the bias and the filters")
    require(bias.dtype == dtype, f"the bias is {bias.dtype}, but the input is {dtype}")
    return channels_first(compute(sums.shape, dtype, lambda *i: sums[i] + bias[i[-1]]))


def _checked_windows(x: Tensor, weight: Tensor, groups: int, *options: list[int]) -> list[Window]:
    require(x.rank == weight.rank >= 3, f"an input of rank {x.rank} has weights of {weight.rank}")
    require(x.dtype == weight.dtype, f"the weights are {weight.dtype}, but the input is {x.dtype}")
    require(groups > 0, f"there cannot be {groups} groups")
    return windows_of(weight.shape[2:], *options)


@operator("convolution.out")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: Sequence[Index],
    groups: int,
) -> Tensor:
    windows = _checked_windows(x, weight, groups, stride, padding, dilation)
    if not transposed:
        return _finished(_forward(x, weight, windows, groups), bias, x.dtype)
    extras = for_each(len(windows), output_padding)
    lengths = [
        (count - 1) * window.stride + window.span - 2 * window.padding + extra
        for window, count, extra in zip(windows, x.shape[2:], extras, strict=True)
    ]
    return _finished(_transposed(x, weight, windows, groups, lengths), bias, x.dtype)


def _weight_gradient(
    gradient: Tensor, x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int
) -> Tensor:
    filters, channels, sizes = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    counts = [window.count(n) for window, n in zip(windows, x.shape[2:], strict=True)]
    require_same_shape(gradient.shape, (x.shape[0], weight.shape[0], *counts), "the gradient")
    require_equal(x.shape[1], channels * groups, "the input's channels and those of the weights")
    source = _with_margins(x, windows)

    def element(group: Index, *rest: Index) -> Expr:
        *taps, channel, column = rest
        return reduce(
            DOT,
            (x.shape[0], *counts),
            lambda n, *at: (
                source[n, *positions(windows, at, taps), group * channels + channel],
                gradient[n, group * filters + column, *at],
            ),
        )

    sums = compute((groups, *sizes, channels, filters), weight.dtype, element)
    return compute(
        weight.shape, weight.dtype, lambda f, c, *taps: sums[f // filters, *taps, c, f % filters]
    )


@operator("convolution_backward.out")
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: object,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: object,
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    windows = _checked_windows(x, weight, groups, stride, padding, dilation)
    require(len(wanted) == 3, "it has three gradients")
    _checked_windows(gradient, weight, groups, stride, padding, dilation)
    if transposed:
        to_input = _forward(gradient, weight, windows, groups)
        to_weight = _weight_gradient(x, gradient, weight, windows, groups)
    else:
        to_input = _transposed(gradient, weight, windows, groups, x.shape[2:])
        to_weight = _weight_gradient(gradient, x, weight, windows, groups)
    to_bias = sum_over(gradient, [0, *range(2, gradient.rank)])
    results = (_finished(to_input, None, x.dtype), to_weight, to_bias)
    return [result if want else None for result, want in zip(results, wanted, strict=True)]
