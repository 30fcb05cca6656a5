"""Activation functions."""

import math

from rushlight.compiler.graph.expression import Expr, where
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.arithmetic import clamp
from rushlight.compiler.graph.operators.conditions import dimension, require, require_equal
from rushlight.compiler.graph.operators.elementwise import Scalar, floating
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, narrow
from rushlight.compiler.graph.primitives import maths


@operator("relu.out")
def relu(x: Tensor) -> Tensor:
    return clamp(x, 0, None)


@operator("hardtanh.out")
def hardtanh(x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    return converted(clamp(x, low, high), x.dtype)


@operator("leaky_relu.out")
def leaky_relu(x: Tensor, slope: Scalar) -> Tensor:
    return floating(lambda v, s: where(v > 0, v, v * s), x, slope)


@operator("elu.out")
def elu(x: Tensor, alpha: Scalar, scale: Scalar, input_scale: Scalar) -> Tensor:
    def curve(v: Expr, a: Expr, outer: Expr, inner: Expr) -> Expr:
        return where(v > 0, v * outer, maths.expm1(v * inner) * (a * outer))

    return floating(curve, x, alpha, scale, input_scale)


@operator("gelu.out")
def gelu(x: Tensor, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")

    def step(v: Expr) -> Expr:
        if approximate == "none":
            return maths.erf(v * math.sqrt(0.5))
        return maths.tanh((v + v * v * v * 0.044715) * math.sqrt(2 / math.pi))

    return floating(lambda v: v * 0.5 * (step(v) + 1), x)


@operator("silu.out")
def silu(x: Tensor) -> Tensor:
    return floating(lambda v: v * maths.sigmoid(v), x)


@operator("glu.out")
def gated(x: Tensor, dim: int) -> Tensor:
    require(x.rank > 0, "a scalar cannot be halved")
    length = x.shape[dimension(dim, x.rank)]
    require_equal(length // 2 * 2, length, "two halves and the whole axis")
    halves = (narrow(x, dim, start, length // 2) for start in (0, length // 2))
    return floating(lambda v, gate: v * maths.sigmoid(gate), *halves)


@operator("logit.out")
def logit(x: Tensor, margin: float | None) -> Tensor:
    def log_odds(p: Expr) -> Expr:
        if margin is not None and margin >= 0:
            p = where(p < margin, margin, where(p > 1 - margin, 1 - margin, p))
        return maths.log(p / (1 - p))

    return floating(log_odds, x)
