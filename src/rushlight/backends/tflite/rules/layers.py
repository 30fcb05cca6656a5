"""Operators with weights."""

import math
from typing import Any

import numpy as np

from rushlight.backends.layout import CHANNELS_LAST
from rushlight.backends.partitioning import need
from rushlight.backends.tflite.builder import Builder
from rushlight.backends.tflite.graph import (
    GREATEST,
    SAME,
    VALID,
    Quantization,
    Tensor,
    constant,
    integers,
)
from rushlight.backends.tflite.operand import Operand, Reshaped
from rushlight.backends.tflite.rules.pointwise import binary, floats
from rushlight.backends.tflite.rules.table import aten, rule
from rushlight.backends.tflite.rules.views import sliced
from rushlight.backends.tflite.rules.windows import as_picture, framed

# Half of an accumulator's range, which leaves the rest for the products.
_LARGEST_BIAS = 2**30
_CHANNEL_AXES = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": -1}


def _parameters(
    x: Operand, weight: Operand, bias: Operand | None, arrange: Any, axis: int = 0
) -> list[Tensor]:
    """Weights and bias. `arrange` takes the former from output channels first to TFLite's order."""
    need(weight.is_constant and (not bias or bias.is_constant), "its weights are not constants")
    count = weight.shape[0]
    need(not bias or bias.shape in ((count,), (1, count), (1,), ()), "its bias is a matrix")
    offsets = np.broadcast_to(bias.real().reshape(-1) if bias else 0.0, count)
    if x.quantization is None:
        return [constant(arrange(weight.real()), "float32"), constant(offsets, "float32")]

    need(weight.quantization and weight.tensor.dtype == "int8", "its weights are not int8")
    need(weight.quantization and weight.quantization.zero == 0, "its weights are not symmetric")
    stored, spread = weight.stored(), weight.scales().reshape(count, -1)
    need((spread == spread[:, :1]).all(), "its weights' scales are not by output channel")
    # A channel of tiny weights needs a coarser scale, or its bias would overflow.
    least = np.abs(offsets) / (x.quantization.scale * _LARGEST_BIAS)
    by_channel = weight.quantization and len(weight.quantization.scales) > 1
    scales = np.maximum(spread[:, 0], least if by_channel else least.max()).astype(np.float32)
    if (scales != spread[:, 0]).any():
        stored = np.rint(stored * (spread[:, 0] / scales).reshape(-1, *[1] * (stored.ndim - 1)))
    steps = scales.astype(np.float64) * x.quantization.scale
    used = slice(None if by_channel else 1)
    return [
        constant(arrange(stored), "int8", Quantization(tuple(scales[used].tolist()), 0, axis)),
        constant(np.rint(offsets / steps), "int32", Quantization(tuple(steps[used].tolist()))),
    ]


@rule(aten.linear.default, whole=True, lazy=True)
def linear(b: Builder, x: Operand | Reshaped, weight: Operand, bias: Operand | None) -> Operand:
    need(weight.rank == 2, "its weight is not a matrix")
    columns: Any = slice(None)
    if isinstance(x, Reshaped) and (found := x.as_rows()):
        rows, columns = found
    else:
        rows = b.view(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    parameters = _parameters(rows, weight, bias, lambda data: data[:, columns])
    sizes = rows.shape[0], weight.shape[0]
    result = b.add("FULLY_CONNECTED", [b.tensor(rows, (0, 1)), *parameters], sizes, b.wanted)
    return b.view(Operand.of(result), b.shape)


@rule(aten.mm.default, lazy=True)
def mm(b: Builder, x: Operand | Reshaped, weight: Operand) -> Operand:
    return linear(b, x, weight.permuted((1, 0)), None)


@rule(aten.addmm.default, lazy=True)
def addmm(b: Builder, bias: Operand, x: Operand | Reshaped, weight: Operand, *factors: Any) -> Any:
    need(all(factor == 1 for factor in factors), "its alpha or beta is not 1")
    return linear(b, x, weight.permuted((1, 0)), bias)


@rule(aten.bmm.default)
def bmm(b: Builder, x: Operand, y: Operand) -> Operand:
    return b.result("BATCH_MATMUL", [b.tensor(each, (0, 1, 2)) for each in (x, y)], (0, 1, 2))


def _channels_last(data: np.ndarray) -> np.ndarray:
    return (data if data.ndim == 4 else data[:, :, None]).transpose(CHANNELS_LAST)


@rule(aten.convolution.default)
def convolution(
    b: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _: list[int],
    groups: int,
) -> Operand:
    need(x.rank in (3, 4), "it has more than two spatial axes")

    def pair(given: Any, unit: int) -> tuple[int, ...]:
        return (unit, given[0]) if x.rank == 3 else (given[0], given[-1])

    picture = as_picture(b, x)
    kernel, sizes = pair(weight.shape[2:], 1), pair(b.shape[2:], 1)
    strides, margins, dilations = pair(stride, 1), pair(padding, 0), pair(dilation, 1)
    if transposed:
        need(groups == 1 and dilations == (1, 1), "it is transposed, and grouped or dilated")
        swapped = weight.permuted((1, 0, *range(2, weight.rank)))
        parameters = _parameters(x, swapped, bias, _channels_last)
        return b.view(_transposed(b, picture, parameters, strides, margins, sizes), b.shape)

    reach = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    source, mode = framed(b, picture, reach, strides, margins, sizes)
    options = {"padding": mode, "strideH": strides[0], "strideW": strides[1]}
    options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    if groups == x.shape[1] > 1:
        code, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", weight.shape[0] // groups
        parameters = _parameters(x, weight, bias, lambda w: _channels_last(w).swapaxes(0, 3), 3)
    else:
        code, parameters = "CONV_2D", _parameters(x, weight, bias, _channels_last)
    shape = x.shape[0], *sizes, weight.shape[0]
    result = b.add(code, [source, *parameters], shape, b.wanted, **options)
    return b.view(Operand.of(result, CHANNELS_LAST), b.shape)


def _transposed(
    b: Builder, x: Operand, parameters: list[Tensor], strides: Any, margins: Any, sizes: Any
) -> Operand:
    """TFLite trims a transposed convolution in one way or not at all. A slice does the others."""
    weights, bias = parameters
    axes = list(zip(x.shape[2:], weights.shape[1:3], strides, margins, sizes, strict=True))
    if all(out == n * step and start == max(k - step, 0) // 2 for n, k, step, start, out in axes):
        mode, whole, margins = SAME, sizes, (0, 0)
    else:
        mode = VALID
        whole = [max((n - 1) * step + k, start + out) for n, k, step, start, out in axes]
    shape = x.shape[0], *whole, weights.shape[0]
    inputs = [integers(*shape), weights, b.tensor(x, CHANNELS_LAST), bias]
    options = {"padding": mode, "strideH": strides[0], "strideW": strides[1]}
    result = Operand.of(b.add("TRANSPOSE_CONV", inputs, shape, b.wanted, **options), CHANNELS_LAST)
    return sliced(b, result, {2 + i: range(margins[i], margins[i] + sizes[i]) for i in (0, 1)})


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm(b: Builder, x: Operand, *arguments: Any) -> list[Operand]:
    *given, _, epsilon = arguments
    need(all(each is None or each.is_constant for each in given), "its statistics vary")
    gain, offset, mean, variance = (
        each.real() if each else default for each, default in zip(given, (1, 0, 0, 1), strict=True)
    )
    factors = gain / np.sqrt(variance + epsilon)
    offsets = offset - mean * factors
    if b.wanted:
        return [_scaled_by_channel(b, x, factors, offsets)]
    if folded := _folded(b, x, factors, offsets):
        return [folded]
    shape = (-1, *[1] * (x.rank - 2))
    scaled = binary("MUL", b, x, floats(factors.reshape(shape)))
    return [binary("ADD", b, scaled, floats(offsets.reshape(shape)))]


def _folded(b: Builder, x: Operand, factors: np.ndarray, offsets: np.ndarray) -> Operand | None:
    """The layer that made `x`, with its channels scaled and shifted."""
    layer = x.tensor.producer
    if not layer or layer.code not in _CHANNEL_AXES or "fusedActivationFunction" in layer.options:
        return None
    innermost = x.is_in((*(dim for dim in x.order if dim != 1), 1))
    if x.tensor.shared or not innermost or x.tensor.shape[-1] != len(factors):
        return None
    source, weights, bias = list[Any](layer.inputs)
    axis = _CHANNEL_AXES[layer.code]
    scaled = np.moveaxis(np.moveaxis(weights.data, axis, -1) * factors, -1, axis)
    inputs = [source, *(constant(d, "float32") for d in (scaled, bias.data * factors + offsets))]
    return x._replace(tensor=b.amended(x.tensor, inputs))


def _scaled_by_channel(b: Builder, x: Operand, factors: np.ndarray, offsets: np.ndarray) -> Operand:
    """A depthwise convolution, each of whose scales holds its factor exactly."""
    need(x.rank <= 4, "it has more than two spatial axes")
    scales = Quantization(tuple((np.where(factors, abs(factors), 1) / GREATEST).tolist()))
    weight = Operand.of(constant(np.sign(factors).reshape(-1, 1, 1, 1) * GREATEST, "int8", scales))
    picture = as_picture(b, x)
    parameters = _parameters(x, weight, floats(offsets), lambda w: w.swapaxes(0, 3), 3)
    inputs = [b.tensor(picture, CHANNELS_LAST), *parameters]
    options = {"padding": VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    result = b.add("DEPTHWISE_CONV_2D", inputs, inputs[0].shape, b.wanted, **options)
    return b.view(Operand.of(result, CHANNELS_LAST), b.shape)
