"""Arithmetic and activations. They work in whatever order their operands' axes lie."""

import math
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from rushlight.backends.layout import row_major
from rushlight.backends.partitioning import need
from rushlight.backends.xnnpack.builder import Builder, Operand, constant
from rushlight.backends.xnnpack.rules.table import aten, rule
from rushlight.formats.xnnpack import nodes
from rushlight.formats.xnnpack.graph import Limits

_TAKES_LIMITS = (
    *(nodes.Convolution, nodes.FullyConnected, nodes.Pooling),
    *(nodes.Add, nodes.Subtract, nodes.Multiply, nodes.Div),
)


def unary(kind: Any, builder: Builder, x: Operand) -> Operand:
    return builder.add(partial(kind, builder.id_of(x, x.order)), x.order, x.shape)


def binary(kind: Any, builder: Builder, left: Operand, right: Any) -> Operand:
    if not isinstance(right, Operand):
        right = _scalar(right, left.value.dtype)
    shape = torch.broadcast_shapes(left.shape, right.shape)
    rank, operands = len(shape), [left, right]
    for position, each in enumerate(operands):
        if each.data is not None and each.rank:
            operands[position] = each.edited(itemgetter((None,) * (rank - each.rank)))
    varying = [each for each in operands if each.data is None and each.rank]
    order = row_major(rank)
    if all(each.rank == rank for each in varying):
        # An operand that was rearranged came from a layer, and the next layer will want the same.
        order = next((each.order for each in varying if each.order != order), order)
    ids = [builder.id_of(each, order if each.rank == rank else None) for each in operands]
    return builder.add(partial(kind, *ids), order, shape)


def _number(given: Any) -> float:
    need(isinstance(given, int | float), "it takes a number that varies")
    return float(given)


def _scalar(given: Any, dtype: torch.dtype) -> Operand:
    number, limits = _number(given), torch.finfo(dtype)
    fits = number == 0 or not math.isfinite(number) or limits.tiny <= abs(number) <= limits.max
    need(fits, f"{number} is beyond the range of {dtype}")
    return constant(torch.tensor(number, dtype=dtype))


for _operator, _unary in {
    aten.abs.default: nodes.Abs,
    aten.ceil.default: nodes.Ceiling,
    aten.cos.default: nodes.Cos,
    aten.exp.default: nodes.Exp,
    aten.floor.default: nodes.Floor,
    aten.log.default: nodes.Log,
    aten.neg.default: nodes.Negate,
    aten.rsqrt.default: nodes.ReciprocalSquareRoot,
    aten.sigmoid.default: nodes.Sigmoid,
    aten.sin.default: nodes.Sin,
    aten.sqrt.default: nodes.SquareRoot,
    aten.tanh.default: nodes.Tanh,
}.items():
    rule(_operator)(partial(unary, _unary))

add, multiply = partial(binary, nodes.Add), partial(binary, nodes.Multiply)
rule(aten.hardswish.default, whole=True)(partial(unary, nodes.Hardswish))
rule(aten.mul.Tensor, aten.mul.Scalar)(multiply)
rule(aten.div.Tensor, aten.div.Scalar)(partial(binary, nodes.Div))
rule(aten.maximum.default)(partial(binary, nodes.Maximum))
rule(aten.minimum.default)(partial(binary, nodes.Minimum))


def _sum(kind: Any, builder: Builder, left: Operand, right: Any, alpha: Any) -> Operand:
    if _number(alpha) != 1:
        right = multiply(builder, right, alpha) if isinstance(right, Operand) else right * alpha
    return binary(kind, builder, left, right)


rule(aten.add.Tensor, aten.add.Scalar)(partial(_sum, nodes.Add))
rule(aten.sub.Tensor, aten.sub.Scalar)(partial(_sum, nodes.Subtract))


@rule(aten.pow.Tensor_Scalar)
def _power(builder: Builder, x: Operand, exponent: Any) -> Operand:
    need(_number(exponent) in (2, 3), f"its exponent is {exponent}")
    square = unary(nodes.Square, builder, x)
    return square if exponent == 2 else multiply(builder, square, x)


def sole_producer(x: Operand, *kinds: type) -> Any:
    """The node that computes `x`, if it is one of `kinds` and its only user may change it."""
    node = x.value.producer
    if node and isinstance(node.operation, kinds) and not x.value.shared and not node.limits:
        return node
    return None


@rule(aten.clamp.default, aten.hardtanh.default)
def _clamp(builder: Builder, x: Operand, low: Any, high: Any) -> Operand:
    limits = Limits(
        -math.inf if low is None else _number(low), math.inf if high is None else _number(high)
    )
    rounded = torch.tensor([limits.output_min, limits.output_max], dtype=torch.float64)
    least, greatest = rounded.to(x.value.dtype).tolist()
    need(least < greatest, "its lower limit is not below its upper one")
    if not sole_producer(x, *_TAKES_LIMITS):
        x = unary(nodes.Clamp, builder, x)
    assert x.value.producer is not None
    x.value.producer.limits = Limits(least, greatest)
    return x


rule(aten.relu.default)(partial(_clamp, low=0, high=None))


@rule(aten.leaky_relu.default)
def _leaky_relu(builder: Builder, x: Operand, slope: Any) -> Operand:
    need(math.isfinite(_number(slope)), f"its slope is {slope}")
    return unary(partial(nodes.LeakyReLU, slope), builder, x)


@rule(aten.elu.default, whole=True)
def _elu(builder: Builder, x: Operand, alpha: Any, scale: Any, input_scale: Any) -> Operand:
    need(0 < _number(alpha) < math.inf and input_scale == 1, "it has an unusual alpha or scale")
    result = unary(partial(nodes.ELU, alpha), builder, x)
    return result if scale == 1 else multiply(builder, result, scale)


@rule(aten.prelu.default, whole=True)
def _prelu(builder: Builder, x: Operand, weight: Operand) -> Operand:
    need(weight.data is not None, "its slopes are computed")
    slopes = builder.reshape(weight, (math.prod(weight.shape), *[1] * (x.rank - 2)))
    return binary(nodes.PReLU, builder, x, slopes)


@rule(aten.gelu.default)
def _gelu(builder: Builder, x: Operand, approximate: str) -> Operand:
    need(x.value.dtype == torch.float32, "XNNPACK has no 16-bit GELU")
    if approximate == "none":
        return unary(nodes.Gelu, builder, x)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    slope = 2 * math.sqrt(2 / math.pi)
    curve = multiply(builder, unary(nodes.Square, builder, x), 0.044715 * slope)
    inner = multiply(builder, add(builder, curve, slope), x)
    return multiply(builder, x, unary(nodes.Sigmoid, builder, inner))


@rule(aten._softmax.default)
def softmax(builder: Builder, x: Operand, dim: int, to_float32: bool = False) -> Operand:
    need(x.rank > 0, "it takes a scalar")
    order = (*(each for each in x.order if each != dim % x.rank), dim % x.rank)
    return builder.add(partial(nodes.Softmax, builder.id_of(x, order)), order, x.shape)
