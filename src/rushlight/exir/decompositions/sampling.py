"""Distributions, from the uniform and the normal one. A runtime has its own generator."""

import math
from typing import Any

import torch
from torch import Tensor

from rushlight.exir.decompositions.table import aten, decomposes, widened


@decomposes(aten.rand_like.default)
def _rand_like(x: Tensor, *, dtype: torch.dtype | None = None, **layout: Any) -> Tensor:
    return torch.rand(x.shape, dtype=dtype or x.dtype)


@decomposes(aten.randn_like.default)
def _randn_like(x: Tensor, *, dtype: torch.dtype | None = None, **layout: Any) -> Tensor:
    return torch.randn(x.shape, dtype=dtype or x.dtype)


@decomposes(aten.randint.low)
def _integers(low: int, high: int, shape: Any, *, dtype: Any = None, **layout: Any) -> Tensor:
    drawn = (torch.rand(shape, dtype=torch.float64) * (high - low)).long() + low
    return drawn.to(dtype or torch.int64)


decomposes(aten.randint.default)(lambda *args, **options: _integers(0, *args, **options))


@decomposes(aten.randint_like.default, aten.randint_like.low_dtype)
def _integers_like(x: Tensor, *ends: int, dtype: Any = None, **layout: Any) -> Tensor:
    low, high = (0, *ends)[-2:]
    return _integers(low, high, x.shape, dtype=dtype or x.dtype)


@decomposes(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1, **generator: Any) -> Tensor:
    return _rand_like(x) * (high - low) + low


@decomposes(aten.normal_functional.default)
def _normal(x: Tensor, mean: Any = 0, std: Any = 1, **generator: Any) -> Tensor:
    return _randn_like(x) * std + mean


@decomposes(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal_around(mean: Any, std: Any = 1, **generator: Any) -> Tensor:
    return _normal(mean + std, mean, std)


@decomposes(aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: Tensor, p: Any, **generator: Any) -> Tensor:
    return (torch.rand(x.shape) < p).to(x.dtype)


@decomposes(aten.rrelu_with_noise_functional.default)
def _leaky_at_random(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (low + high) / 2), noise
    slopes = torch.where(x > 0, 1, _uniform(x, low, high))
    return x * slopes, slopes


@decomposes(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, **generator: Any) -> Tensor:
    # The least step keeps the result above 0, since callers divide by it or take its logarithm.
    drawn = torch.rand(x.shape, dtype=torch.float64).clamp(min=math.ulp(0.5))
    return (drawn.log() / -rate).to(x.dtype)


@decomposes(aten.multinomial.default)
def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, **generator: Any
) -> Tensor:
    weights = widened(weights)
    if replacement and count > 1:
        edges = weights.double().cumsum(-1)
        drawn = torch.rand(*weights.shape[:-1], count, dtype=torch.float64) * edges[..., -1:]
        return torch.searchsorted(edges, drawn, right=True)
    # The first to finish among exponential clocks that run at these rates.
    return (weights / _exponential(weights)).topk(count).indices
