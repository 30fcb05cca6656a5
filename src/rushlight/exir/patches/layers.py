"""Everyday layers whose own code branches on data, in forms that can be traced."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, _refs
from torch.fx.experimental.symbolic_shapes import statically_known_true

from rushlight.exir.decompositions.short_time import WINDOWS, istft


def said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads the mask only to choose a quicker kernel. Applying the mask is always right."""
    return is_causal is True


def _of_any_length(general: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The operator's length is a plain integer, which would fix a dynamic size."""
    varies = any(isinstance(each, torch.SymInt) for each in (*args, *kwargs.values()))
    return (general if varies else operator)(*args, **kwargs)


_GENERAL: dict[str, Any] = {"istft": istft, "linspace": _refs.linspace, "logspace": _refs.logspace}
ANY_LENGTH = {name: partial(_of_any_length, f) for name, f in (_GENERAL | WINDOWS).items()}


def check_batch(shape: Sequence[Any]) -> None:
    _check_statistics(math.prod(shape[2:], start=shape[0]))


def check_instance(shape: Sequence[Any]) -> None:
    _check_statistics(math.prod(shape[2:]))


def _check_statistics(values: Any) -> None:
    torch._check(values != 1, lambda: "a norm needs more than one value for its statistics")


def or_whole(
    reduce: Callable[..., Tensor],
    pool: Callable[..., Tensor],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """A window is a plain integer too, yet `pool(x, x.size(2))` is how models pool a sequence."""
    (size,) = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size]
    varies = isinstance(size, torch.SymInt)
    if varies and padding == 0 and statically_known_true(size == input.shape[-1]):
        return reduce(input, -1, keepdim=True)
    return pool(input, kernel_size, stride or [], padding, *args, **kwargs)


def for_any_count(
    decode: Callable[..., Tensor], coder: Any, rel_codes: Tensor, boxes: Any
) -> Tensor:
    """torchvision's `BoxCoder` branches on the count of boxes."""
    if rel_codes.dim() != 2 or isinstance(rel_codes.shape[0], int):
        return decode(coder, rel_codes, boxes)
    corners = coder.decode_single(rel_codes, torch.cat(boxes))
    return corners.unflatten(1, (rel_codes.shape[1] // 4, 4))
