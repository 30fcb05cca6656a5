"""What each XNNPACK operation means, as a composition of the compiler's operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rushlight.compiler.graph.expression import where
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.activations import elu, gelu, leaky_relu
from rushlight.compiler.graph.operators.arithmetic import (
    add,
    clamp,
    divide,
    floor_divide,
    multiply,
    remainder,
)
from rushlight.compiler.graph.operators.conditions import require, require_same_shape
from rushlight.compiler.graph.operators.convolution import convolution
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import elementwise
from rushlight.compiler.graph.operators.joining import concatenate, padded
from rushlight.compiler.graph.operators.linear import linear, matmul
from rushlight.compiler.graph.operators.normalization import softmax
from rushlight.compiler.graph.operators.pooling import average_pool, max_pool
from rushlight.compiler.graph.operators.reductions import mean_over
from rushlight.compiler.graph.operators.views import (
    converted,
    expand,
    narrow,
    permute,
    reshape,
    transpose,
    unsqueeze,
)
from rushlight.compiler.graph.operators.windows import channels_first, channels_last
from rushlight.formats.xnnpack import nodes


class _Meaning(NamedTuple):
    function: Callable[..., Tensor | list[Tensor]]
    """It takes the operation's table, then the tensors that the table names."""
    flags: int


_MEANINGS: dict[type, _Meaning] = {}


def evaluate(operation: nodes.Operation, operands: list[Tensor | None]) -> list[Tensor]:
    function, known = _MEANINGS[type(operation)]
    unknown = operation.flags & ~(known | nodes.KEEP_DIMS)
    require(not unknown, f"the flags {unknown:#x} are not supported")
    result = function(operation, *operands)
    return result if isinstance(result, list) else [result]


def _means[F: Callable[..., Any]](*kinds: type, flags: int = 0) -> Callable[[F], F]:
    def register(function: F) -> F:
        _MEANINGS.update(dict.fromkeys(kinds, _Meaning(function, flags)))
        return function

    return register


for _kind, _name in {
    nodes.Abs: "abs",
    nodes.Add: "add",
    nodes.Ceiling: "ceil",
    nodes.Cos: "cos",
    nodes.Div: "div",
    nodes.Exp: "exp",
    nodes.Floor: "floor",
    nodes.Log: "log",
    nodes.Maximum: "maximum",
    nodes.Minimum: "minimum",
    nodes.Multiply: "mul",
    nodes.Negate: "neg",
    nodes.ReciprocalSquareRoot: "rsqrt",
    nodes.Sigmoid: "sigmoid",
    nodes.Sin: "sin",
    nodes.SquareRoot: "sqrt",
    nodes.Subtract: "sub",
    nodes.Tanh: "tanh",
}.items():
    _means(_kind)(lambda _, *operands, name=_name: OPERATORS[f"aten::{name}.out"](*operands))

# Any node's result is held to its limits, and converted to its value's type.
_means(nodes.Clamp, nodes.Convert, nodes.Copy)(lambda _, x: x)
_means(nodes.Square)(lambda _, x: multiply(x, x))
_means(nodes.Gelu)(lambda _, x: gelu(x, "none"))
_means(nodes.Hardswish)(lambda _, x: divide(multiply(x, clamp(add(x, 3), 0, 6)), 6))
_means(nodes.ELU)(lambda node, x: elu(x, node.alpha, 1, 1))
_means(nodes.LeakyReLU)(lambda node, x: leaky_relu(x, node.negative_slope))
_means(nodes.PReLU)(lambda _, x, slope: elementwise(lambda v, s: where(v > 0, v, v * s), x, slope))
_means(nodes.Softmax)(lambda _, x: softmax(x, -1, False))
_means(nodes.GlobalAvgPooling2d)(
    lambda node, x: mean_over(x, [-3, -2], bool(node.flags & nodes.KEEP_DIMS))
)
_means(nodes.StaticTranspose)(lambda node, x: permute(x, node.perm))
_means(*nodes.CONCATENATIONS.values())(lambda node, *parts: concatenate(parts, _signed(node.axis)))


def _signed(number: int) -> int:
    return (number ^ 2**31) - 2**31


def _require_each_axis(x: Tensor, *lists: Sequence[int]) -> None:
    for each in lists:
        require(len(each) == x.rank, f"{list(each)} does not suit a tensor of rank {x.rank}")


@_means(nodes.StaticReshape)
def _reshape(node: nodes.StaticReshape, x: Tensor) -> Tensor:
    require(node.new_shape.count(0) <= 1, f"{node.new_shape} leaves several sizes to infer")
    return reshape(x, [size or -1 for size in node.new_shape] or [1])


@_means(nodes.StaticSlice)
def _slice(node: nodes.StaticSlice, x: Tensor) -> Tensor:
    _require_each_axis(x, node.offsets, node.sizes)
    for dim, (start, size) in enumerate(zip(node.offsets, node.sizes, strict=True)):
        x = narrow(x, dim, start, size or x.shape[dim] - start)
    return x


@_means(nodes.StaticConstantPad)
def _pad(node: nodes.StaticConstantPad, x: Tensor) -> Tensor:
    _require_each_axis(x, node.pre_paddings, node.post_paddings)
    margins = list(zip(node.pre_paddings, node.post_paddings, strict=True))
    return padded(x, margins, node.padding_value)


def _like(x: Tensor, weight: Any) -> Any:
    """16-bit layers may store their weights and biases as float32."""
    return weight and converted(weight, x.dtype)


@_means(nodes.FullyConnected, flags=nodes.TRANSPOSED)
def _fully_connected(
    node: nodes.FullyConnected, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if node.flags & nodes.TRANSPOSED:
        weight = transpose(weight, 0, 1)
    return linear(x, _like(x, weight), _like(x, bias))


def _batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    require(min(a.rank, b.rank) >= 2, "it takes matrices")
    rank = max(a.rank, b.rank)
    own, other = (((1,) * rank + each.shape)[-rank:-2] for each in (a, b))
    batch: list[Index] = [m if n == 1 else n for n, m in zip(own, other, strict=True)]
    return matmul(*(expand(each, (*batch, *each.shape[-2:])) for each in (a, _like(a, b))))


@_means(nodes.BatchMatrixMultiply, flags=nodes.TRANSPOSED)
def _matrix_multiply(node: nodes.BatchMatrixMultiply, a: Tensor, b: Tensor) -> Tensor:
    return _batched_matmul(a, transpose(b, -1, -2) if node.flags & nodes.TRANSPOSED else b)


@_means(nodes.ScaledDotProductAttention)
def _attention(
    _: object, query: Tensor, key: Tensor, value: Tensor, scale: Tensor, mask: Tensor
) -> Tensor:
    if key.rank < query.rank:  # all heads share them
        key, value = unsqueeze(key, -3), unsqueeze(value, -3)
    scores = _batched_matmul(multiply(query, scale), transpose(key, -1, -2))
    return _batched_matmul(softmax(add(scores, mask), -1, False), value)


def _planes(x: Tensor) -> Tensor:
    require(x.rank == 4, f"it takes tensors of rank 4, not {x.rank}")
    return channels_first(x)


def _paddings(node: nodes.Padding) -> tuple[list[int], list[tuple[int, int]]]:
    """The even padding that PyTorch's operators take, and the margins of planes beyond that."""
    sides = (node.padding_top, node.padding_bottom), (node.padding_left, node.padding_right)
    rest = [(before - min(before, after), after - min(before, after)) for before, after in sides]
    return [min(pair) for pair in sides], [(0, 0), (0, 0), *rest]


@_means(nodes.Conv2d, nodes.DepthwiseConv2d, nodes.ConvTranspose2d)
def _convolution(node: nodes.Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    groups, inputs, outputs = node.groups, node.group_input_channels, node.group_output_channels
    kernel = node.kernel_height, node.kernel_width
    if isinstance(node, nodes.DepthwiseConv2d):
        weight = transpose(weight, 0, 3)
    expected = (groups * outputs, *kernel, inputs)
    require_same_shape(weight.shape, expected, "the filter and its description")
    x, weight, (padding, rest) = _planes(x), _planes(_like(x, weight)), _paddings(node)
    transposed = isinstance(node, nodes.ConvTranspose2d)
    if transposed:
        swapped = transpose(reshape(weight, (groups, outputs, inputs, *kernel)), 1, 2)
        weight = reshape(swapped, (groups * inputs, outputs, *kernel))
    result = convolution(
        x if transposed else padded(x, rest),
        weight,
        _like(x, bias),
        [node.subsampling_height, node.subsampling_width],
        padding,
        [node.dilation_height, node.dilation_width],
        transposed,
        [node.adjustment_height, node.adjustment_width],
        groups,
    )
    return channels_last(padded(result, [(-a, -b) for a, b in rest]) if transposed else result)


def _window(node: nodes.Pooling) -> tuple[list[int], list[int]]:
    return [node.pooling_height, node.pooling_width], [node.stride_height, node.stride_width]


@_means(nodes.MaxPooling2d)
def _max_pool(node: nodes.Pooling, x: Tensor) -> Tensor:
    (padding, rest), dilation = _paddings(node), [node.dilation_height, node.dilation_width]
    planes = padded(_planes(x), rest, -math.inf)
    return channels_last(max_pool(2, planes, *_window(node), padding, dilation, False)[0])


@_means(nodes.AvgPooling2d)
def _average_pool(node: nodes.Pooling, x: Tensor) -> Tensor:
    """Padding never counts."""
    planes, (padding, rest) = _planes(x), _paddings(node)

    def average(source: Tensor) -> Tensor:
        return average_pool(2, padded(source, rest), *_window(node), padding, False, False, None)

    result = average(planes)
    if any(map(any, rest)):
        result = divide(result, average(filled((1, 1, *planes.shape[2:]), 1, x.dtype)))
    return channels_last(result)


@_means(nodes.ArgMaxPooling2d)
def _arg_max_pool(node: nodes.ArgMaxPooling2d, x: Tensor) -> list[Tensor]:
    """A position counts down the columns of its own window."""
    height, width = window = [node.pooling_height, node.pooling_width]
    margins = (node.padding_top, node.padding_bottom), (node.padding_left, node.padding_right)
    planes = padded(_planes(x), [(0, 0), (0, 0), *margins], -math.inf)
    best, place = max_pool(2, planes, window, window, [0], [1], False)
    row, column = floor_divide(place, planes.shape[3]), remainder(place, planes.shape[3])
    position = add(remainder(row, height), remainder(column, width), height)
    return [channels_last(best), channels_last(position)]


@_means(nodes.StaticResizeBilinear2D, flags=nodes.ALIGN_CORNERS)
def _resize(node: nodes.StaticResizeBilinear2D, x: Tensor) -> Tensor:
    sizes, aligned = [node.new_height, node.new_width], bool(node.flags & nodes.ALIGN_CORNERS)
    resize = OPERATORS["aten::upsample_bilinear2d.vec_out"]
    return channels_last(resize(_planes(x), sizes, aligned, None))
