"""Matrix products, convolution, batch norm, pooling and resizing."""

import math
from functools import partial
from typing import Any

import torch

from rushlight.backends.layout import CHANNELS_LAST, row_major
from rushlight.backends.partitioning import need
from rushlight.backends.xnnpack.builder import (
    Builder,
    Operand,
    constant,
    is_static,
    regrouped,
    same_shape,
)
from rushlight.backends.xnnpack.rules.pointwise import add, multiply, softmax, sole_producer
from rushlight.backends.xnnpack.rules.table import aten, rule
from rushlight.backends.xnnpack.rules.views import pad
from rushlight.backends.xnnpack.rules.weights import quantized_layer
from rushlight.exir.traits import may_pool_only_padding
from rushlight.formats.xnnpack import nodes


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


@rule(aten.linear.default, whole=True)
def _linear(builder: Builder, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    need(weight.rank == 2 and x.rank > 0, "its weights are not a matrix")
    need(is_static(*weight.shape), "its weights have a dynamic size")
    fits = bias is None or same_shape(bias.shape, weight.shape[:1])
    transposed = weight.data is None and weight.order != row_major(2)
    own_bias = bias if fits else None
    if weight.data is not None and weight.value.quantization:
        ids = quantized_layer(builder, x, weight, own_bias, row_major(x.rank), row_major(2))
    else:
        order = weight.order if transposed else None
        ids = builder.id_of(x), builder.id_of(weight, order), builder.id_of(own_bias)
    operation = partial(nodes.FullyConnected, *ids, flags=nodes.TRANSPOSED * transposed)
    result = builder.add(operation, row_major(x.rank), (*x.shape[:-1], weight.shape[0]))
    return result if fits else add(builder, result, bias)


@rule(aten.addmm.default)
def _add_matmul(
    builder: Builder, bias: Operand, a: Operand, b: Operand, beta: Any, alpha: Any
) -> Operand:
    need(beta == 1 and alpha == 1, "it scales its terms")
    return _linear(builder, a, b.permuted((1, 0)), bias)


@rule(aten.mm.default, aten.bmm.default)
@rule(aten.matmul.default, whole=True)
def _matmul(builder: Builder, a: Operand, b: Operand) -> Operand:
    if b.rank == 2 and is_static(*b.shape):
        return _linear(builder, a, b.permuted((1, 0)))
    need(a.rank == b.rank >= 2, "its operands' ranks differ")
    transposed = b.data is None and b.order[-1] == b.rank - 2
    operation = partial(
        nodes.BatchMatrixMultiply,
        builder.id_of(a),
        # XNNPACK may rewrite this operand's transpose, even if the left one reads it too.
        builder.id_of(b, _swapped(b.rank) if transposed else None, alone=True),
        flags=nodes.TRANSPOSED * transposed,
    )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return builder.add(operation, row_major(a.rank), (*batch, a.shape[-2], b.shape[-1]))


@rule(aten.scaled_dot_product_attention.default, whole=True)
def _attention(
    builder: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Operand:
    # PyTorch gives 0 for a row that is wholly masked, which takes operators that XNNPACK lacks.
    need(mask is None and not (dropout or causal or grouped), "it has a mask or shared heads")
    need(is_static(query.shape[-1]), "its heads have a dynamic size")
    need(query.value.dtype == torch.float32, "its scores could overflow 16 bits")
    scaled = multiply(builder, query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = _matmul(builder, scaled, key.permuted(_swapped(key.rank)))
    return _matmul(builder, softmax(builder, scores, -1), value)


def _pair(option: list[int], first: int | None = None) -> tuple[int, int]:
    """Along the height and the width. One number serves both, unless there is a `first`."""
    need(is_static(*option), "its window varies")
    return option[0] if first is None else first, option[-1]


def _sides(padding: tuple[int, int]) -> tuple[int, ...]:
    """Top, right, bottom and left."""
    return (*padding, *padding)


@rule(aten.convolution.default)
def _convolution(
    builder: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Operand:
    need(x.rank in (3, 4), "it has three spatial dimensions")
    need(weight.data is not None and (bias is None or bias.data is not None), "its weights vary")
    shape, line = builder.result.shape, x.rank == 3
    if line:  # a picture of one row
        rows = builder.reshape(x.permuted((0, 2, 1)), (x.shape[0], 1, x.shape[2], x.shape[1]))
        x, weight = rows.permuted((0, 3, 1, 2)), weight.edited(lambda data: data.unsqueeze(2))
        shape = (*shape[:2], 1, shape[2])
    one, zero = (1, 0) if line else (None, None)
    steps, adjustment = _pair(stride, one), _pair(extra, zero)
    need(all(a < n for a, n in zip(adjustment, steps, strict=True)), "its output padding is large")
    kind: Any = nodes.Conv2d
    if transposed:
        kind = nodes.ConvTranspose2d
        weight = _by_outputs(weight, groups)
    outputs, inputs, *kernel = weight.shape
    order = CHANNELS_LAST
    if inputs == 1 and groups > 1 and not transposed:
        kind, order = nodes.DepthwiseConv2d, (1, 2, 3, 0)
    if weight.value.quantization:
        need(x.value.quantization or kind is nodes.Conv2d, "its input needs a fixed range")
        ids = quantized_layer(builder, x, weight, bias, CHANNELS_LAST, order)
    else:  # A 16-bit convolution takes 32-bit weights too, and a transposed one no others.
        ids = (
            builder.id_of(x, CHANNELS_LAST),
            builder.id_of(weight.edited(torch.Tensor.float), order),
            builder.id_of(bias and bias.edited(torch.Tensor.float)),
        )
    operation = partial(
        kind,
        *_sides(_pair(padding, zero)),
        *(*kernel, *steps, *_pair(dilation, one)),
        *(inputs, outputs // groups, groups, *adjustment),
        *ids,
    )
    result = builder.add(operation, CHANNELS_LAST, shape)
    if line:
        flat = builder.reshape(result.permuted(CHANNELS_LAST), (shape[0], shape[3], shape[1]))
        return flat.permuted((0, 2, 1))
    return result


def _by_outputs(weight: Operand, groups: int) -> Operand:
    """A transposed convolution's weights as [outputs, inputs / groups, height, width]."""
    if groups == 1:
        return weight.permuted((1, 0, 2, 3))
    return regrouped(weight, lambda w: w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1))


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(builder: Builder, x: Operand, *arguments: Any) -> list[Operand]:
    *given, _, epsilon = arguments
    need(not x.value.quantization, "XNNPACK has it only for floats")
    need(all(each is None or each.data is not None for each in given), "its statistics vary")
    weight, bias, mean, variance = (each and each.data.double() for each in given)
    scale = (1 if weight is None else weight) / (variance + epsilon).sqrt()
    shift = (0 if bias is None else bias) - mean * scale
    if _folded(builder, x, scale, shift):
        return [x]
    shape, dtype = (-1, *[1] * (x.rank - 2)), x.value.dtype
    tag = next(filter(None, (each and each.value.tag for each in given)), None)
    factor, term = (constant(each.reshape(shape).to(dtype), tag=tag) for each in (scale, shift))
    return [add(builder, multiply(builder, x, factor), term)]


def _folded(builder: Builder, x: Operand, scale: torch.Tensor, shift: torch.Tensor) -> bool:
    """Whether the layer that computes `x` could take on scaling and shifting its channels."""
    node = sole_producer(x, nodes.Convolution, nodes.FullyConnected)
    if node is None or x.order[-1] != 1:
        return False
    layer = node.operation
    filters = builder.values[layer.filter_id]
    dtype, has_bias = filters.dtype, layer.bias_id != nodes.NO_VALUE
    bias = (
        builder.values[layer.bias_id]
        if has_bias
        else constant(torch.zeros(len(shift)).to(dtype)).value
    )
    if filters.data is None or bias.data is None or filters.quantization:
        return False
    last = isinstance(layer, nodes.DepthwiseConv2d)
    factors = scale if last else scale.reshape(-1, *[1] * (filters.data.dim() - 1))
    filters.data = (filters.data * factors).to(dtype)
    bias.data = (bias.data * scale + shift).to(dtype)
    if not has_bias:
        layer.bias_id = builder.id_of(constant(bias.data, tag=filters.tag))
    return True


def _pooled(
    builder: Builder, kind: Any, x: Operand, sides: Any, size: Any, stride: Any, dilation: Any
) -> Operand:
    need(x.rank == 4, "it has no batch")
    need(math.prod(size) > 1, "its window is one element")
    need(all(n <= k for n, k in zip(stride, size, strict=True)), "its windows leave gaps")
    source = builder.id_of(x, CHANNELS_LAST)
    return builder.add(partial(kind, *sides, *size, *stride, *dilation, source), CHANNELS_LAST)


@rule(aten.max_pool2d_with_indices.default)
def _max_pool(
    builder: Builder, x: Operand, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[Operand]:
    size, stride, padding, dilation = map(_pair, (size, stride or size, padding, dilation))
    need(
        not may_pool_only_padding(x.shape[-2:], padding, dilation), "a window may hold only padding"
    )
    after = list(padding)
    if ceil:
        need(is_static(*x.shape[-2:]), "it rounds a dynamic size up")
        for n, count in enumerate(builder.result[0].shape[-2:]):
            reach = (count - 1) * stride[n] + (size[n] - 1) * dilation[n] + 1
            after[n] = max(reach - padding[n] - x.shape[n - 2], padding[n])
    sides = padding[0], after[1], after[0], padding[1]
    return [_pooled(builder, nodes.MaxPooling2d, x, sides, size, stride, dilation)]


@rule(aten.avg_pool2d.default)
def _average_pool(
    builder: Builder,
    x: Operand,
    size: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Operand:
    need(not ceil and divisor is None, "it has ceil_mode or a divisor")
    size, stride, padding = map(_pair, (size, stride or size, padding))
    if count_padding:
        x, padding = pad(builder, x, [padding[1]] * 2 + [padding[0]] * 2, 0), (0, 0)
    return _pooled(builder, nodes.AvgPooling2d, x, _sides(padding), size, stride, (1, 1))


@rule(aten.mean.dim)
def _mean(builder: Builder, x: Operand, dims: Any, keep: bool, dtype: object) -> Operand:
    need(x.rank == 4 and sorted(d % 4 for d in dims or ()) == [2, 3], "it is not over a picture")
    source = builder.id_of(x, CHANNELS_LAST)
    operation = partial(nodes.GlobalAvgPooling2d, source, flags=nodes.KEEP_DIMS)
    result = builder.add(operation, CHANNELS_LAST, (*x.shape[:2], 1, 1))
    return builder.reshape(result, builder.result.shape)


@rule(aten.upsample_bilinear2d.vec, whole=True)
def _resize(builder: Builder, x: Operand, sizes: Any, aligned: bool, scales: Any) -> Operand:
    height, width = new = builder.result.shape[2:]
    need(is_static(*new), "its result has a dynamic size")
    if scales is not None and not aligned:
        # XNNPACK's scale is the ratio of the sizes, and PyTorch's the one given.
        pairs = zip(x.shape[2:], scales, new, strict=True)
        need(all(is_static(n) and n * scale == m for n, scale, m in pairs), "its scale is rounded")
    source, flags = builder.id_of(x, CHANNELS_LAST), nodes.ALIGN_CORNERS * aligned
    operation = partial(nodes.StaticResizeBilinear2D, height, width, source, flags=flags)
    return builder.add(operation, CHANNELS_LAST)
