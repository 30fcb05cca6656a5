"""Everyday layers whose own code branches on data, in forms that can be traced."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, _refs
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.modules import transformer

from rushlight.exir.decompositions.pooling import max_pool1d
from rushlight.exir.decompositions.short_time import WINDOWS, istft, stft
from rushlight.exir.detection import traceable_detection
from rushlight.exir.packing import traceable_packing
from rushlight.exir.redirection import redirected, traced_as
from rushlight.exir.shortcuts import without_shortcuts

aten = torch.ops.aten
functional: Any = torch.nn.functional

_ANY_LENGTH: dict[str, Callable[..., Tensor]] = {
    "istft": istft,
    "linspace": _refs.linspace,
    "logspace": _refs.logspace,
    **WINDOWS,
}


@contextmanager
def traceable_layers() -> Iterator[None]:
    changes: tuple[Any, ...] = (
        traceable_packing(),
        traceable_detection(),
        without_shortcuts(),
        redirected(transformer._detect_is_causal_mask, _said_to_be_causal),
        redirected(functional._verify_batch_size, partial(_check_statistics, over_batch=True)),
        redirected(functional._verify_spatial_size, partial(_check_statistics, over_batch=False)),
        traced_as({aten.stft.default: stft, aten.istft.default: istft}),
        traced_as({aten.max_pool1d.default: max_pool1d}),
        *(mock.patch.object(torch, name, _of_any_length(name)) for name in _ANY_LENGTH),
        mock.patch.object(torch, "max_pool1d", _or_whole(torch.max_pool1d, torch.amax)),
        mock.patch.object(functional, "avg_pool1d", _or_whole(functional.avg_pool1d, torch.mean)),
    )
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield


def _said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads the mask only to choose a quicker kernel. Applying the mask is always right."""
    return is_causal is True


def _of_any_length(name: str) -> Callable[..., Tensor]:
    """The operator's length is a plain integer, which would fix a dynamic size."""
    operator, general = getattr(torch, name), _ANY_LENGTH[name]

    def function(*args: Any, **kwargs: Any) -> Tensor:
        varies = any(isinstance(each, torch.SymInt) for each in (*args, *kwargs.values()))
        return (general if varies else operator)(*args, **kwargs)

    return function


def _check_statistics(shape: Sequence[Any], over_batch: bool) -> None:
    values = math.prod(shape[2:], start=shape[0] if over_batch else 1)
    torch._check(values != 1, lambda: "a norm needs more than one value for its statistics")


def _or_whole(pool: Callable[..., Tensor], reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A window is a plain integer too, yet `pool(x, x.size(2))` is how models pool a sequence."""

    def pooled(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        (size,) = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size]
        varies = isinstance(size, torch.SymInt)
        if varies and padding == 0 and statically_known_true(size == input.shape[-1]):
            return reduce(input, -1, keepdim=True)
        return pool(input, kernel_size, stride or [], padding, *args, **kwargs)

    return pooled
