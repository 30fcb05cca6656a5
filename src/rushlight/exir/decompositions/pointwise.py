"""Pointwise operators and products that a runtime lacks, in those that it has."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false

from rushlight.exir.decompositions.table import as_float, aten, decomposes, widened

decomposes(aten.__lshift__.Scalar)(aten.bitwise_left_shift.Tensor_Scalar)
decomposes(aten.__lshift__.Tensor)(aten.bitwise_left_shift.Tensor)
decomposes(aten.__rshift__.Scalar)(aten.bitwise_right_shift.Tensor_Scalar)
decomposes(aten.__rshift__.Tensor)(aten.bitwise_right_shift.Tensor)


def _scalar_first(operator: OpOverload) -> Callable[..., Tensor]:
    return lambda a, b: operator(aten.scalar_tensor(a, dtype=torch.result_type(a, b)), b)


for _packet in (
    *(aten.remainder, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor),
    *(aten.bitwise_left_shift, aten.bitwise_right_shift),
):
    decomposes(_packet.Scalar_Tensor)(_scalar_first(_packet.Tensor))


@decomposes(torch.ops.prims.convert_element_type.default)
def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return aten._to_copy(x, dtype=dtype)


@decomposes(torch.ops.prims.copy_strided.default)
def _copy_strided(x: Tensor, stride: Any) -> Tensor:
    """PyTorch's own rules end with this to keep an operand's layout, which a view may rely on."""
    # An axis lies inside each of those whose stride is at least its own.
    depths = [sum(guard_or_false(other >= own) for other in stride) for own in stride]
    order = sorted(range(x.dim()), key=depths.__getitem__)
    dense = x.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(axis) for axis in range(x.dim())])


@decomposes(aten.fmax.default)
def _greater_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | (b > a), b, a)


@decomposes(aten.fmin.default)
def _lesser_number(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | (b < a), b, a)


@decomposes(aten.exp2.default)
def _power_of_two(x: Tensor) -> Tensor:
    return NotImplemented if x.is_complex() else torch.pow(2.0, as_float(x))


@decomposes(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return NotImplemented
    x = as_float(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.ldexp.Tensor)
def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    dtype = torch.result_type(x, exponent)
    scaled = x * torch.pow(2.0, exponent.double())
    return scaled.to(dtype if dtype.is_floating_point or dtype.is_complex else torch.float32)


@decomposes(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    rounded = (wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale
    return rounded.to(x.dtype)


@decomposes(aten.lcm.default)
def _common_multiple(a: Tensor, b: Tensor) -> Tensor:
    divisor = torch.gcd(a, b)
    return (a.to(divisor.dtype) // torch.where(divisor == 0, 1, divisor) * b).abs()


@decomposes(aten.special_spherical_bessel_j0.default)
def _spherical_bessel(x: Tensor) -> Tensor:
    x = as_float(x)
    return torch.where(x == 0, 1.0, torch.where(x.isinf(), 0.0, x.sin() / x))


@decomposes(aten.dist.default)
def _distance(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, p)


@decomposes(aten.var_mean.correction)
def _var_and_mean(
    x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    variance = aten.var.correction(x, dim, correction=correction, keepdim=keepdim)
    return variance, aten.mean.dim(x, dim, keepdim)


@decomposes(aten.addmv.default)
def _add_vector_matmul(bias: Tensor, matrix: Tensor, vector: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias.reshape(-1, 1), matrix, vector[:, None], **scales)[:, 0]


@decomposes(aten.addbmm.default)
def _add_matmuls(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@decomposes(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outer = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(outer, weight.flatten(1), bias)
