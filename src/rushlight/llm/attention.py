"""What transformers' model code calls in place of its own cache and attention. Needs torch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers

from rushlight.errors import ExportError
from rushlight.exir.state import blank_state

ATTENTION = "rushlight"
"""The name for `set_attn_implementation`. It has no mask function, so transformers builds none."""


class LayerCache(torch.nn.Module):
    """One layer's keys and values, each [1, heads, context, width]."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, key_shape: list[int], value_shape: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("keys", blank_state(key_shape, dtype))
        self.register_buffer("values", blank_state(value_shape, dtype))


class Step:
    """The cache as one call sees it: `count` tokens that follow `start` earlier ones."""

    def __init__(self, layers: Iterable[Any], start: torch.Tensor, count: int, context: int):
        self.layers, self.count = list(layers), count
        self.start: Any = start.item()
        torch._check(self.start >= 0, lambda: "start is negative")
        torch._check(self.start + count <= context, lambda: "the tokens go past the context")
        self.positions = torch.arange(count) + self.start
        self._masks: dict[int | None, torch.Tensor] = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.start

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[layer_idx]
        return self._append(layer.keys, keys), self._append(layer.values, values)

    def _append(self, cache: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        cache[:, :, self.positions] = _cast(_nan_if_too_large(new, cache.dtype), cache.dtype)
        return _cast(cache[:, :, : self.start + self.count], new.dtype)

    def visible(self, window: int | None) -> torch.Tensor:
        """Which keys each query may see, as [queries, keys]."""
        if window not in self._masks:
            keys, queries = torch.arange(self.start + self.count), self.positions[:, None]
            causal = keys <= queries
            self._masks[window] = causal if window is None else causal & (keys > queries - window)
        return self._masks[window]


def _nan_if_too_large(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A NaN always reaches the logits. An infinity could vanish in a softmax or a soft cap."""
    return x if x.dtype == dtype else torch.where(x.abs() > torch.finfo(dtype).max, torch.nan, x)


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # To keep the strides, tracing would have to know whether the cache is full.
    return x if x.dtype == dtype else x.to(dtype, memory_format=torch.contiguous_format)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    visible: Callable[[int | None], torch.Tensor],
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attention in Core ATen. The model's caller passes `visible`, which is `Step.visible`."""
    if attention_mask is not None or any(others.get(n) is not None for n in _OTHER_SCORES):
        raise ExportError(f"{type(module).__name__} adds its own mask, bias or sinks to attention")
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (
        grouped @ key[:, :, None].mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    )
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if getattr(module, "is_causal", True):
        scores = torch.where(visible(sliding_window), scores, -torch.inf)
    mixed = scores.softmax(-1) @ value[:, :, None]
    return mixed.flatten(1, 2).transpose(1, 2).contiguous(), None


_OTHER_SCORES = ("s_aux", "position_bias", "alibi")

transformers.AttentionInterface.register(ATTENTION, attend)
