"""Arithmetic, activations and reductions. All of them keep their input's order of axes."""

import functools
import math
from typing import Any

import numpy as np

from rushlight.backends.partitioning import need
from rushlight.backends.tflite.builder import Builder
from rushlight.backends.tflite.graph import (
    CLAMPS,
    GREATEST,
    LEAST,
    Quantization,
    constant,
    integers,
)
from rushlight.backends.tflite.operand import Operand
from rushlight.backends.tflite.rules.table import aten, rule
from rushlight.backends.tflite.rules.views import leading

# TFLite's integer kernels for these functions give their results in one fixed way.
UNIT_RANGE, SIGNED_UNIT_RANGE = Quantization.of(1 / 256, LEAST), Quantization.of(1 / 128)
_FUSING = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL"}


def floats(values: Any) -> Operand:
    return Operand.of(constant(values, "float32"))


def binary(code: str, b: Builder, x: Operand, y: Operand | float, alpha: float = 1) -> Operand:
    y = y if isinstance(y, Operand) else floats(y)
    if alpha != 1:
        need(not b.wanted, "it has an alpha")
        y = binary("MUL", b, y, alpha) if not y.is_constant else floats(y.real() * alpha)
    shape = np.broadcast_shapes(x.shape, y.shape)
    both = [b.view(each, (1,) * (len(shape) - each.rank) + each.shape) for each in (x, y)]
    order = leading(both).order
    inputs = [b.tensor(each, order) for each in both]
    return Operand.of(b.add(code, inputs, [shape[dim] for dim in order], b.wanted), order)


rule(aten.add.Tensor, aten.add.Scalar)(functools.partial(binary, "ADD"))
rule(aten.sub.Tensor, aten.sub.Scalar)(functools.partial(binary, "SUB"))
rule(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(binary, "MUL"))


@rule(aten.div.Tensor, aten.div.Scalar)
def divide(b: Builder, x: Operand, y: Operand | float) -> Operand:
    y = y if isinstance(y, Operand) else floats(y)
    if not b.wanted:
        return binary("DIV", b, x, y)
    need(y.is_constant and y.real().all(), "integers can be divided only by a constant")
    return binary("MUL", b, x, floats(1 / y.real()))


@rule(aten.neg.default)
def negate(b: Builder, x: Operand) -> Operand:
    return binary("MUL", b, x, -1)


@rule(aten.relu.default)
def relu(b: Builder, x: Operand) -> Operand:
    return clamp(b, x, 0, None)


@rule(aten.hardtanh.default, aten.clamp.default)
def clamp(b: Builder, x: Operand, low: float | None, high: float | None) -> Operand:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    need(b.rounded or (low, high) == (0, math.inf), "its result is not quantized to int8")
    wanted, producer = b.wanted, x.tensor.producer
    if (name := CLAMPS.get((low, high))) and x.quantization == wanted:
        fuses = producer and producer.code in _FUSING and not x.tensor.shared
        if fuses and producer and "fusedActivationFunction" not in producer.options:
            return x._replace(tensor=b.amended(x.tensor, fusedActivationFunction=name))
    if name:
        return _unary(name, b, x)
    x = b.converted(x, wanted)
    limits: Any = (wanted.stored(low), wanted.stored(high)) if wanted else (low, high)
    idle = (LEAST, GREATEST) if wanted else (-math.inf, math.inf)
    for code, limit, no_limit in zip(("MAXIMUM", "MINIMUM"), limits, idle, strict=True):
        if limit != no_limit:
            x = binary(code, b, x, Operand.of(constant(limit, x.tensor.dtype, wanted)))
    return x


def _unary(code: str, b: Builder, x: Operand, **options: Any) -> Operand:
    return x._replace(tensor=b.add(code, [x.tensor], x.tensor.shape, b.wanted, **options))


rule(aten.abs.default)(functools.partial(_unary, "ABS"))
rule(aten.hardswish.default, whole=True)(functools.partial(_unary, "HARD_SWISH"))


def _need_fixed(b: Builder, fixed: Quantization) -> None:
    need(
        b.wanted in (None, fixed),
        f"its result must have scale 1/{1 / fixed.scale:.0f} and zero point {fixed.zero}",
    )


@rule(aten.sigmoid.default)
def sigmoid(b: Builder, x: Operand) -> Operand:
    _need_fixed(b, UNIT_RANGE)
    return _unary("LOGISTIC", b, x)


@rule(aten.tanh.default)
def tanh(b: Builder, x: Operand) -> Operand:
    _need_fixed(b, SIGNED_UNIT_RANGE)
    return _unary("TANH", b, x)


@rule(aten.leaky_relu.default)
def leaky_relu(b: Builder, x: Operand, slope: float) -> Operand:
    need(slope >= 0 or not b.wanted, "its slope is negative")
    return _unary("LEAKY_RELU", b, x, alpha=slope)


@rule(aten.gelu.default)
def gelu(b: Builder, x: Operand, approximate: str) -> Operand:
    return _unary("GELU", b, x, approximate=approximate == "tanh")


@rule(aten.elu.default, whole=True)
def elu(b: Builder, x: Operand, *factors: float) -> Operand:
    need(all(factor == 1 for factor in factors), "its alpha or scale is not 1")
    return _unary("ELU", b, x)


@rule(aten.hardsigmoid.default, whole=True)
def hardsigmoid(b: Builder, x: Operand) -> Operand:
    # The sum gets steps six times those of the result, so it is rounded only once.
    wanted = b.wanted
    b.wanted = wanted and Quantization.of(wanted.scale * 6, wanted.zero)
    limited = clamp(b, binary("ADD", b, x, 3), 0, 6)
    b.wanted = wanted
    return binary("MUL", b, limited, 1 / 6)


def _along_last(code: str, b: Builder, x: Operand, dim: int, **options: Any) -> Operand:
    need(x.rank > 0, "its input is a scalar")
    order = (*(each for each in x.order if each != dim % x.rank), dim % x.rank)
    return b.result(code, [b.tensor(x, order)], order, **options)


@rule(aten._softmax.default)
def softmax(b: Builder, x: Operand, dim: int, _: bool) -> Operand:
    _need_fixed(b, UNIT_RANGE)
    return _along_last("SOFTMAX", b, x, dim, beta=1.0)


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, x: Operand, dim: int, _: bool) -> Operand:
    need(not b.wanted, "it is converted only in float")
    return _along_last("LOG_SOFTMAX", b, x, dim)


@rule(aten.mean.dim)
def mean(b: Builder, x: Operand, dims: list[int] | None, *_: Any) -> Operand:
    need(x.rank > 0, "its input is a scalar")
    axes = sorted(x.order.index(dim % x.rank) for dim in dims or range(x.rank))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.sizes())]
    kept = b.add("MEAN", [b.tensor(x), integers(*axes)], sizes, b.wanted, keepDims=True)
    return b.view(Operand.of(kept, x.order), b.shape)


@rule(aten.mean.default)
def mean_of_all(b: Builder, x: Operand, *_: Any) -> Operand:
    return mean(b, x, None)
