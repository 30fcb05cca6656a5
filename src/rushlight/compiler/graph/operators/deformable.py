"""torchvision's deformable convolution: each tap is sampled where it lands, and then multiplied."""

from rushlight.compiler.dtypes import INT64, is_float, working_type
from rushlight.compiler.graph.expression import DOT, Expr, cast, reduce, where
from rushlight.compiler.graph.index import Index, flatten
from rushlight.compiler.graph.method import Tensor, compute, private
from rushlight.compiler.graph.operators.conditions import (
    checked_index,
    require,
    require_equal,
    require_same_shape,
)
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import reshape
from rushlight.compiler.graph.operators.windows import channels_first, channels_last, windows_of
from rushlight.compiler.graph.primitives import floor


def _bilinear(pictures: Tensor, n: Index, y: Expr, x: Expr, channel: Index) -> Expr:
    """A channels-last picture at a point between its pixels, with zeros around it."""
    height, width = pictures.shape[1:3]

    def taps(position: Expr, size: Index) -> list[tuple[Expr, Index, Expr]]:
        """The pixels on either side: whether each exists, a safe index for it, and its weight."""
        low, found = floor(position), []
        for pixel, weight in ((low, 1 - (position - low)), (low + 1, position - low)):
            exists = (pixel >= 0) & (pixel < size)
            found.append(
                (exists, checked_index(cast(where(exists, pixel, 0), INT64), size), weight)
            )
        return found

    first, *others = (
        where(has_row & has_column, pictures[n, row, column, channel], 0) * (p * q)
        for has_row, row, p in taps(y, height)
        for has_column, column, q in taps(x, width)
    )
    return where((y <= -1) | (y >= height) | (x <= -1) | (x >= width), 0, sum(others, first))


@operator("torchvision::deform_conv2d")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_down: int,
    stride_across: int,
    padding_down: int,
    padding_across: int,
    dilation_down: int,
    dilation_across: int,
    groups: int,
    offset_groups: int,
    masked: bool,
) -> Tensor:
    require(x.rank == weight.rank == 4, "it takes pictures and weights of rank 4")
    types = {each.dtype for each in (x, weight, offsets, mask, bias)}
    require(is_float(x.dtype) and len(types) == 1, "it takes floats of one type")
    require(groups > 0 and offset_groups > 0, "it needs at least one group")
    (batch, depth, height, width), (filters, channels, *sizes) = x.shape, weight.shape
    down, across = windows_of(
        sizes,
        (stride_down, stride_across),
        (padding_down, padding_across),
        (dilation_down, dilation_across),
    )
    grid, taps = (down.count(height), across.count(width)), sizes[0] * sizes[1]
    sharing, group_filters = depth // offset_groups, filters // groups
    require_equal(depth, channels * groups, "the input's channels and those of the weights")
    require_equal(sharing * offset_groups, depth, "whole groups of channels and their count")
    require_equal(group_filters * groups, filters, "whole groups of filters and their count")
    require_same_shape(offsets.shape, (batch, 2 * offset_groups * taps, *grid), "offsets and taps")
    if masked:
        require_same_shape(mask.shape, (batch, offset_groups * taps, *grid), "the mask and taps")
    require_same_shape(bias.shape, [filters], "the bias and the filters")
    pictures, dtype = private(channels_last(x), row_major=True), working_type(x.dtype)

    def sample(n: Index, row: Index, column: Index, *rest: Index) -> Expr:
        i, j, group, channel = rest
        tap = flatten((group, i, j), (offset_groups, *sizes))
        y = offsets[n, 2 * tap, row, column] + (down.position(row, i) - down.padding)
        z = offsets[n, 2 * tap + 1, row, column] + (across.position(column, j) - across.padding)
        value = _bilinear(pictures, n, y, z, group * sharing + channel)
        return value * mask[n, tap, row, column] if masked else value

    sampled = private(compute((batch, *grid, *sizes, offset_groups, sharing), dtype, sample), True)
    patches = reshape(sampled, (batch, *grid, *sizes, depth))

    def element(n: Index, row: Index, column: Index, group: Index, number: Index) -> Expr:
        chosen = group * group_filters + number

        def factors(i: Index, j: Index, c: Index) -> tuple[Expr, Expr]:
            return patches[n, row, column, i, j, group * channels + c], weight[chosen, c, i, j]

        return reduce(DOT, (*sizes, channels), factors)

    sums = reshape(
        compute((batch, *grid, groups, group_filters), dtype, element), (batch, *grid, filters)
    )
    return channels_first(compute(sums.shape, x.dtype, lambda *i: sums[i] + bias[i[-1]]))
