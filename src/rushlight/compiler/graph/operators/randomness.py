"""Random numbers. Each use hashes a fresh seed with every position."""

import math
from collections.abc import Sequence

from rushlight.compiler.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    is_float,
    working_type,
)
from rushlight.compiler.graph.expression import Expr, apply, cast
from rushlight.compiler.graph.index import Index, flatten
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import fresh_seed, require
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import elementwise
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.sorting import ranking
from rushlight.compiler.graph.operators.views import converted, require_sizes
from rushlight.compiler.graph.primitives import maths, primitive
from rushlight.compiler.graph.primitives.language import Value

_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


@primitive(12)
def _split_mix(seed: Value, position: Value) -> Value:
    """Steele, Lea and Flood's SplitMix64, at any position of its sequence."""
    return _mixed(_mixed(seed.astype(UINT64)) + position.astype(UINT64) * 0x9E37_79B9_7F4A_7C15)


def _mixed(state: Value) -> Value:
    state = (state ^ (state >> 30)) * 0xBF58_476D_1CE4_E5B9
    state = (state ^ (state >> 27)) * 0x94D0_49BB_1331_11EB
    return state ^ (state >> 31)


def _uniform(shape: Sequence[Index], dtype: DType) -> Tensor:
    """From 0 to below 1, in steps that `dtype` holds exactly."""
    require(is_float(dtype), f"it makes floats, not {dtype}")
    require_sizes(shape)
    seed, bits = fresh_seed(), _PRECISION[dtype.name]

    def element(*i: Index) -> Expr:
        word = apply(_split_mix, seed, flatten(i, shape), dtype=UINT64)
        return cast(cast(word & ((1 << bits) - 1), INT64), working_type(dtype)) * 2.0**-bits

    return compute(shape, dtype, element)


@operator("rand.out")
def uniform(shape: Sequence[Index], *, out: Declared) -> Tensor:
    return _uniform(shape, out.dtype)


@operator("randn.out")
def normal(shape: Sequence[Index], *, out: Declared) -> Tensor:
    def box_muller(u: Expr, v: Expr) -> Expr:
        radius = maths.sqrt(maths.log(1 - u) * -2)
        return radius * maths.cos(v * (2 * math.pi))

    u, v = (_uniform(shape, working_type(out.dtype)) for _ in range(2))
    return elementwise(box_muller, u, v, result=out.dtype)


@operator("randperm.out")
def permutation(length: Index, *, out: Declared) -> Tensor:
    return converted(ranking(_uniform([length], FLOAT64), length), out.dtype)


@operator("native_dropout.out")
def dropout(x: Tensor, p: float, training: bool | None) -> list[Tensor]:
    require(0 <= p <= 1, f"{p} is not a probability")
    if training is False:
        return [x, filled(x.shape, True, BOOL)]
    kept = elementwise(lambda u: u >= p, _uniform(x.shape, FLOAT32), result=BOOL)
    scale = 0 if p == 1 else 1 / (1 - p)
    return [elementwise(lambda v, keep: v * keep * scale, x, kept, dtype=x.dtype), kept]
