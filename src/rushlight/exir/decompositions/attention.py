"""Causal attention, as PyTorch's fused kernel computes it."""

import torch
from torch import Tensor
from torch._decomp.decompositions import scaled_dot_product_flash_attention_for_cpu

from rushlight.exir.decompositions.table import aten, decomposes, widened


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The kernel overwrites hidden scores. PyTorch's own rule adds to them, which keeps a NaN."""
    if not is_causal:
        return scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout_p, attn_mask=attn_mask, scale=scale
        )
    key, value = (_by_query_head(widened(each), query.shape[1]) for each in (key, value))
    scores = widened(query) @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    rows, columns = (torch.arange(size) for size in scores.shape[2:])
    weights = aten._safe_softmax(torch.where(columns <= rows[:, None], scores, -torch.inf), -1)
    mixed = (weights @ value).to(query.dtype)
    # Later views were traced with the strides that PyTorch's rule gives.
    return mixed.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), weights


def _by_query_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)
