"""Evenly spaced points, histograms, and reductions over segments."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from rushlight.exir.decompositions.table import aten, decomposes, widened


def _evenly(start: Tensor, end: Tensor, count: int) -> Tensor:
    """Each point is measured from the nearer end, so that both ends are exact."""
    at, step = torch.arange(count, dtype=start.dtype), (end - start) / max(count - 1, 1)
    return torch.where(at < max(count // 2, 1), start + step * at, end - step * (count - 1 - at))


def _spaced(
    operator: Any, start: Any, end: Any, count: int, *base: float, **options: Any
) -> Tensor:
    """PyTorch's own rule truncates float32 points to integers, and its kernel float64 ones."""
    dtype = options.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return decomposition_table[operator](start, end, count, *base, **options)
    ends = [
        each if torch.is_tensor(each) else torch.full((), each, dtype=torch.double)
        for each in (start, end)
    ]
    first, last = (each.to(dtype).double() for each in ends)
    if operator.overloadpacket is aten.linspace:
        return _evenly(first, last, count).to(dtype)
    points = _evenly(first, last, count) if count != 1 else ends[0].double().reshape(1)
    return torch.pow(base[0] if base else 10.0, points).to(dtype)


for _packet in (aten.linspace, aten.logspace):
    for _name in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"):
        decomposes(getattr(_packet, _name))(partial(_spaced, getattr(_packet, _name)))


def _range(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The ends that are given, or else those of the data. Equal ends move apart by `margin`."""
    if given or not x.numel():
        low, high = (x.new_full((), each) for each in given or (0, 1))
    else:
        low, high = x.min(), x.max()
    apart = (low == high).to(x.dtype) * margin
    return low - apart, high + apart


@decomposes(aten.histc.default)
def _counts(x: Tensor, bins: int = 100, least: float = 0, greatest: float = 0) -> Tensor:
    flat = widened(x).flatten()
    low, high = _range(flat, None if least == greatest else (least, greatest), 1)
    inside = (flat >= low) & (flat <= high)
    places = torch.where(inside, (flat - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=torch.int64).scatter_add(0, places, inside.long()).to(x.dtype)


@decomposes(aten._histogramdd_bin_edges.default)
def _edges(x: Tensor, bins: Sequence[int], *, range: Any = None, **others: Any) -> list[Tensor]:
    return [
        _evenly(*_range(x[..., dim], range and range[2 * dim : 2 * dim + 2], 0.5), count + 1)
        for dim, count in enumerate(bins)
    ]


@decomposes(aten._histogramdd_from_bin_tensors.default)
def _histogram(
    x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    points, shape = x.reshape(x.shape[:-1].numel(), len(edges)), [len(e) - 1 for e in edges]
    shares = x.new_ones(len(points)) if weight is None else weight.flatten()
    places, volumes = torch.zeros(len(points), dtype=torch.int64), x.new_ones(())
    for values, ends, count in zip(points.unbind(1), edges, shape, strict=True):
        shares = torch.where((values >= ends[0]) & (values <= ends[-1]), shares, 0)
        places = places * count + torch.bucketize(values, ends[1:-1], right=True)
        volumes = volumes.unsqueeze(-1) * ends.diff()
    sums = x.new_zeros(math.prod(shape)).scatter_add(0, places, shares).reshape(shape)
    return sums / sums.sum() / volumes if density else sums


@decomposes(aten._histogramdd_from_bin_cts.default)
def _even_histogram(x: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Tensor:
    return _histogram(x, _edges(x, bins, range=range), **options)


@decomposes(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def _flat_histogram(
    x: Tensor, bins: Any = 100, *, range: Any = None, **options: Any
) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.numel(), 1)
    edges = [bins.clone()] if torch.is_tensor(bins) else _edges(points, [bins], range=range)
    return _histogram(points, edges, **options), edges[0]


_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


@decomposes(aten.segment_reduce.default)
def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: float | None = None,
    **others: Any,
) -> Tensor:
    if offsets is None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    (how, identity), count = _SEGMENT_REDUCTIONS[reduce], offsets.shape[-1] - 1
    axis, inner = axis % x.dim(), (1,) * (x.dim() - offsets.dim())
    # What lies before the first offset or after the last goes to a spare segment at each end.
    places = torch.arange(x.shape[axis]).expand(x.shape[: axis + 1])
    owners = torch.searchsorted(offsets.long(), places, right=True).reshape(places.shape + inner)
    shape = (*x.shape[:axis], count + 2, *x.shape[axis + 1 :])
    start = x.new_full(shape, identity if initial is None else initial)
    result = start.scatter_reduce(axis, owners.expand(x.shape), x, how).narrow(axis, 1, count)
    if reduce != "mean":
        return result
    sizes = offsets.diff().reshape(*offsets.shape[:-1], count, *inner)
    return result / (sizes if initial is None else sizes.clamp(min=1))
