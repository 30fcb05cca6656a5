"""Four-bit weights: choosing them, packing them, and the operator that unpacks them."""

import torch

GROUP = 32
# What a group's largest magnitude may stand for, in steps. Above 8 it is clipped.
_REACHES = torch.linspace(6.6, 9.4, 8).tolist()
_GROUPS_AT_ONCE = 4096


@torch.library.custom_op("rushlight::dequantize_int4", mutates_args=())
def dequantize_int4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Each byte holds two values plus 8, the even column in its low half."""
    steps = torch.stack([packed & 15, packed >> 4], -1).float() - 8
    return (steps.view(*scales.shape, -1) * scales.float()[..., None]).flatten(1)


@dequantize_int4.register_fake
def _(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return packed.new_empty(packed.shape[0], 2 * packed.shape[1], dtype=torch.float32)


def quantize_int4(
    weight: torch.Tensor, group: int = GROUP, signed_scales: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed values and bfloat16 scales. A negative scale lends -8 to a group's positive side."""
    groups = weight.reshape(-1, group)
    packed = torch.empty(len(groups), group // 2, dtype=torch.uint8)
    scales = torch.empty(len(groups), dtype=torch.bfloat16)
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        scales[part] = _best_scales(groups[part], signed_scales)
        stored = (_steps(groups[part], scales[part].float()) + 8).to(torch.uint8)
        packed[part] = stored[:, ::2] | stored[:, 1::2] << 4
    return packed.view(len(weight), -1), scales.view(len(weight), -1)


def _steps(groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (groups / scales[:, None]).round_().clamp_(-8, 7)


def _best_scales(groups: torch.Tensor, signed: bool) -> torch.Tensor:
    """Round at several trial scales, fit each rounding's scale by least squares, keep the best."""
    low, high = groups.amin(1), groups.amax(1)
    if signed:
        extreme = torch.where(high > -low, -high, -low)
    else:
        extreme = torch.maximum(-low, high * (8 / 7))
    empty = extreme.abs() < 1e-30
    extreme = extreme.masked_fill(empty, 1)
    unit = groups / extreme[:, None]
    best, explained = torch.full_like(extreme, 1 / 8), torch.zeros_like(extreme)
    for reach in _REACHES:
        steps = (unit * reach).round_().clamp_(-8, 7)
        overlap = torch.linalg.vecdot(steps, unit)
        fitted = overlap / torch.linalg.vecdot(steps, steps)
        better = fitted * overlap > explained
        best = torch.where(better, fitted, best)
        explained = torch.where(better, fitted * overlap, explained)
    return best * extreme
