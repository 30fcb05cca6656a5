"""Eight bits: weights with a scale for each output channel, and activations in groups."""

import torch

_SMALLEST_NORMAL = torch.finfo().smallest_normal
_SMALL_SCALE, _SMALL_SHARE = 1e-12, 1e-9


@torch.library.custom_op("rushlight::round_to_int8", mutates_args=())
def round_to_int8(x: torch.Tensor, group: int) -> torch.Tensor:
    """`x` after a trip through int8. In each group along a row, the largest magnitude is 127."""
    groups = x.unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp_(min=_SMALLEST_NORMAL)
    return (groups * (1 / scales)).round_().mul_(scales).flatten(-2).contiguous()


@round_to_int8.register_fake
def _(x: torch.Tensor, group: int) -> torch.Tensor:
    return x.new_empty(x.shape)


def quantize_int8(weight: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values from -127 to 127, and their scales.

    Neighbouring pixels are alike and activations are mostly positive, so errors of one sign add
    up in a layer's result. Those in each window, and then in each channel, are made to cancel.
    """
    channels = weight.movedim(axis, 0).contiguous()
    rows = channels.flatten(1)
    scales = rows.abs().amax(1, keepdim=True) / 127
    scales.clamp_(min=_least_scale(float(scales.max())))
    exact = (rows / scales).clamp_(-127, 127)
    steps = exact.round()
    for span in sorted({channels[0, 0].numel(), rows.shape[1]} - {1}):
        _balance(steps.view(-1, span), exact.view(-1, span))
    stored = steps.to(torch.int8).view_as(channels).movedim(0, axis)
    return stored.contiguous(), scales.flatten()


def _least_scale(greatest: float) -> float:
    """A dead channel's scale must not underflow when it is multiplied by an input's."""
    if not greatest:
        return _SMALL_SCALE
    return max(min(_SMALL_SCALE, greatest * _SMALL_SHARE), _SMALLEST_NORMAL)


def _balance(steps: torch.Tensor, exact: torch.Tensor) -> None:
    """Round the closest calls the other way, until each row's errors sum to half a step or less."""
    errors = exact - steps
    shortfall = errors.sum(1, keepdim=True).round_()
    direction, count = shortfall.sign(), shortfall.abs()
    closest = errors.mul_(direction).topk(int(count.max())).indices
    steps.scatter_add_(1, closest, direction * (torch.arange(closest.shape[1]) < count))
