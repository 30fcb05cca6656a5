"""Order statistics, and the pooling and resizing that pick from irregular windows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from rushlight.exir.decompositions.table import aten, decomposes, widened

Pair = tuple[Tensor, Tensor]


def _picked(ordered: Sequence[Tensor], rank: Tensor, dim: int, keepdim: bool) -> Pair:
    values, indices = (each.gather(dim, rank) for each in ordered)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@decomposes(aten.kthvalue.default)
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, indices = x.topk(k, dim, largest=False)
    if x.dim() == 0:
        return values, indices
    rank = torch.full_like(indices.narrow(dim, 0, 1), k - 1)
    return _picked((values, indices), rank, dim, keepdim)


def _median(skip_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    if not skip_nan:
        rank = torch.where(x.isnan().any(dim, keepdim=True), numbers, rank)
    return _picked(x.sort(dim), rank, dim, keepdim)


def _median_of_all(skip_nan: bool, x: Tensor) -> Tensor:
    return _median(skip_nan, x.reshape(-1), 0)[0] if x.numel() else x.new_full((), torch.nan)


for _packet in (aten.median, aten.nanmedian):
    decomposes(_packet.dim)(partial(_median, _packet is aten.nanmedian))
    decomposes(_packet.default)(partial(_median_of_all, _packet is aten.nanmedian))


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The least of the commonest values, at its last position."""
    values, indices = x.sort(dim)
    if x.dim() == 0:
        return values, indices
    places = torch.ones_like(indices).cumsum(dim)
    starts = torch.where(values != values.roll(1, dim), places, 1).cummax(dim).values
    return _picked((values, indices), (places - starts).argmax(dim, keepdim=True), dim, keepdim)


def _max_of_windows(x: Tensor, windows: Sequence[Tensor]) -> Pair:
    """For each of the last axes, `windows` has positions shaped (planes..., windows, taps)."""
    rank = len(windows)
    planes, places = x.shape[:-rank], torch.zeros((), dtype=torch.int64)
    for axis, positions in enumerate(windows):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = positions.shape[-2:]
        places = places * x.shape[axis - rank] + positions.reshape(*positions.shape[:-2], *shape)
    places = places.expand(*planes, *places.shape[-2 * rank :]).flatten(-rank)
    taps = x.flatten(-rank).gather(-1, places.flatten(len(planes))).reshape(places.shape)
    values, best = taps.max(-1)
    return values, places.gather(-1, best.unsqueeze(-1)).squeeze(-1)


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> Pair:
    def window(length: int, count: int) -> Tensor:
        at = torch.arange(count).unsqueeze(1)
        taps = torch.arange((length + count - 1) // max(count, 1) + 1)
        return torch.minimum(at * length // count + taps, ((at + 1) * length - 1) // count)

    return _max_of_windows(x, list(map(window, x.shape[-len(counts) :], counts, strict=True)))


@decomposes(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def _fractional_max_pool(
    x: Tensor, sizes: Sequence[int], counts: Sequence[int], samples: Tensor
) -> Pair:
    def window(length: int, size: int, count: int, shift: Tensor) -> Tensor:
        at, step = torch.arange(count), shift.new_full((), length - size) / max(count - 1, 1)
        starts = ((at + shift) * step).long() - (shift * step).long()
        return torch.where(at == count - 1, length - size, starts).unsqueeze(-1) + torch.arange(
            size
        )

    rank = len(sizes)
    shifts = widened(samples if x.dim() == rank + 2 else samples[0]).split(1, -1)
    # In two dimensions, PyTorch lists the width's sample first.
    each = x.shape[-rank:], sizes, counts, shifts[::-1] if rank == 2 else shifts
    return _max_of_windows(x, list(map(window, *each, strict=False)))


@decomposes(aten.upsample_bicubic2d.default)
def _bicubic(x: Tensor, *options: Any) -> Tensor:
    """For bytes, PyTorch's own rule rounds otherwise than its kernel."""
    if x.dtype == torch.uint8:
        return NotImplemented
    return decompositions.upsample_bicubic2d_default(x, *options)


@decomposes(aten.upsample_bicubic2d.vec)
def _bicubic_by_factors(x: Tensor, sizes: Any, corners: bool, factors: Any) -> Tensor:
    sizes = decompositions.upsample_compute_output_size(x.shape, sizes, factors)
    return aten.upsample_bicubic2d.default(x, sizes, corners, *(factors or ()))
