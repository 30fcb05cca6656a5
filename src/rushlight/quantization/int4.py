"""Four-bit weights: choosing them, packing them, and the operator that unpacks them."""

import torch

from rushlight.quantization.gptq import Feedback

GROUP = 32
# What a group's largest magnitude may stand for, in steps. Above 8 it is clipped.
_REACHES = torch.linspace(6.6, 9.4, 8).tolist()
# The search stays in the cache. Feedback takes a column at a time, so it wants many rows.
_SEARCHED_AT_ONCE, _ROUNDED_AT_ONCE = 1 << 17, 1 << 23


@torch.library.custom_op("rushlight::dequantize_int4", mutates_args=())
def dequantize_int4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each byte holds two values plus 8, the even column in its low half."""
    steps = torch.stack([packed & 15, packed >> 4], -1).float() - 8
    return (steps.view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)


@dequantize_int4.register_fake
def _(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return packed.new_empty(packed.shape[0], 2 * packed.shape[1], dtype=torch.float32)


def quantize_int4(
    weight: torch.Tensor,
    group: int = GROUP,
    signed_scales: bool = True,
    feedback: Feedback | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed values and bfloat16 scales. A negative scale lends -8 to a group's positive side."""
    width = weight.shape[1]
    packed = torch.empty(len(weight), width // 2, dtype=torch.uint8)
    scales = torch.empty(len(weight), width // group, dtype=torch.bfloat16)
    importance = (feedback.importance if feedback else torch.ones(width)).view(-1, group)
    for part in _parts(weight, _SEARCHED_AT_ONCE):
        groups = weight[part].unflatten(1, (-1, group))
        scales[part] = _best_scales(groups, importance, signed_scales)
    for part in _parts(weight, _ROUNDED_AT_ONCE):
        rows, each = weight[part], scales[part].float().repeat_interleave(group, 1)
        steps = feedback.rounded(rows, each, _nearest) if feedback else _nearest(rows / each)
        stored = (steps + 8).to(torch.uint8)
        packed[part] = stored[:, ::2] | stored[:, 1::2] << 4
    return packed, scales


def _parts(weight: torch.Tensor, count: int) -> list[slice]:
    """Runs of whole rows that hold about `count` weights."""
    rows = max(count // weight.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


def _nearest(steps: torch.Tensor) -> torch.Tensor:
    return steps.round_().clamp_(-8, 7)


def _best_scales(groups: torch.Tensor, importance: torch.Tensor, signed: bool) -> torch.Tensor:
    """Round at several trial scales, fit each rounding's scale by least squares, keep the best."""
    low, high = groups.amin(-1), groups.amax(-1)
    if signed:
        extreme = torch.where(high > -low, -high, -low)
    else:
        extreme = torch.maximum(-low, high * (8 / 7))
    extreme = extreme.masked_fill(extreme.abs() < 1e-30, 1)
    unit = groups / extreme[..., None]
    best, explained = torch.full_like(extreme, 1 / 8), torch.zeros_like(extreme)
    for reach in _REACHES:
        steps = _nearest(unit * reach)
        weighted = steps * importance
        overlap = torch.linalg.vecdot(weighted, unit)
        fitted = overlap / torch.linalg.vecdot(weighted, steps)
        better = fitted * overlap > explained
        best = torch.where(better, fitted, best)
        explained = torch.where(better, fitted * overlap, explained)
    return best * extreme
