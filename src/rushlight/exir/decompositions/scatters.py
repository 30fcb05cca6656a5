"""Gathers and scatters in their rarer spellings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rushlight.exir.decompositions.table import aten, decomposes, widened


@decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if torch.is_tensor(source) else x.new_full(index.shape, source)
    if reduce == "add":
        return x.scatter_add(dim, index, source)
    return x.scatter_reduce(dim, index, source, "prod")


@decomposes(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    along = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    spread = index.long().reshape(along).expand(source.shape)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    steps, matrices = torch.arange(source.shape[-1]), x.movedim((dim1, dim2), (-2, -1))
    at = [None] * (x.dim() - 2) + [steps + max(-offset, 0), steps + max(offset, 0)]
    return aten.index_put(matrices, at, source.to(x.dtype)).movedim((-2, -1), (dim1, dim2))


@decomposes(aten.as_strided_scatter.default)
def _strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    if not x.is_contiguous() or x.storage_offset():
        return NotImplemented
    places = torch.arange(x.numel()).as_strided(size, stride, offset)
    return _put(x, places, source.to(x.dtype))


@decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if x.dim() == 0 or x.numel() == 0:
        return torch.full((size, x.dim()), fill_value)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size), right=True)
    strides = (x.shape[dim + 1 :].numel() for dim in range(x.dim()))
    found = [places // stride % length for stride, length in zip(strides, x.shape, strict=True)]
    return torch.where(places.unsqueeze(1) < x.numel(), torch.stack(found, 1), fill_value)


@decomposes(aten._embedding_bag_forward_only.default)
def _embedding_bag(table: Tensor, *options: Any) -> tuple[Tensor, ...]:
    return aten._embedding_bag(table.contiguous(), *options)


@decomposes(aten.embedding_renorm.default)
def _renormalised(table: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    rows = widened(table.index_select(0, ids.flatten()))
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    rows = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return table.index_put((ids.flatten(),), rows.to(table.dtype))


@decomposes(aten.unique_consecutive.default)
def _runs(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """PyTorch infers a wrong shape from a negative dimension."""
    if dim is None or dim >= 0:
        return NotImplemented
    return aten.unique_consecutive(x, inverse, counts, dim + max(x.dim(), 1))
