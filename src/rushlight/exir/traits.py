"""The operators that only move, pick or limit values, for quantizers and delegates alike."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def overloads(*names: str) -> set[Any]:
    packets = (getattr(aten, name) for name in names)
    return {getattr(packet, overload) for packet in packets for overload in packet.overloads()}


CLAMPS = {aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.clamp.default}

# As `torch.export` spells them, which is what quantizers see.

MAX_POOLS = {aten.max_pool1d.default: 1, aten.max_pool2d.default: 2}
"""With their counts of pooled axes."""
_CONCATENATIONS = overloads("cat", "concat", "concatenate")
_SLICES = overloads("slice", "select", "narrow")
JOINS = _CONCATENATIONS | overloads("stack")
PARTS = {*_SLICES, operator.getitem}
SELECTING = {*MAX_POOLS, *_CONCATENATIONS, *_SLICES, aten.view.default} | overloads(
    *("flatten", "unflatten", "reshape", "squeeze", "unsqueeze", "permute", "transpose"),
    *("contiguous", "clone", "dropout", "feature_dropout"),
)
"""Every quantizer gives their operands and their result one range."""
_SPLITS = overloads("split", "split_with_sizes", "chunk", "unbind")
MOVING = SELECTING | _SPLITS | PARTS
"""A rounding's noise passes through these as it is, whether or not they run on integers."""
SHARING_IN_TFLITE = {*SELECTING, *_SPLITS, *JOINS} | overloads(
    *("t", "alias", "view_as", "_unsafe_view", "upsample_nearest2d"),
    *("avg_pool1d", "avg_pool2d", "upsample_bilinear2d"),
)
"""TFLite gives these the range of their input, even those that average."""

# In the edge dialect, which is what delegates see.

RESHAPES = {
    *(aten.view_copy.default, aten.unsqueeze_copy.default),
    *(aten.squeeze_copy.dim, aten.squeeze_copy.dims),
}
"""They leave every element where it lies, so XNNPACK takes them only beside other work."""
VIEWS = {*RESHAPES, aten.permute_copy.default, aten.clone.default}
"""What decomposition leaves between an operator and its conversions."""
FREE_IN_TFLITE = {*VIEWS, aten.alias_copy.default, aten.expand_copy.default}
"""They change only how a tensor is described, so an NPU takes them only beside other work."""
PASSING_ROUNDING = {
    *(*FREE_IN_TFLITE, *CLAMPS, aten.cat.default, aten.constant_pad_nd.default),
    *(aten.slice_copy.Tensor, aten.select_copy.int, aten.split_with_sizes_copy.default),
    *(aten.max_pool2d_with_indices.default, aten.upsample_nearest2d.vec),
}
"""Rounding before one of these is as rounding after it."""


def may_pool_only_padding(lengths: Sequence[Any], padding: Any, dilation: Any) -> bool:
    """Whether a dilated window can step over the whole input, and so give minus infinity."""
    margins, gaps = (np.broadcast_to(each, len(lengths)).tolist() for each in (padding, dilation))
    axes = zip(lengths, margins, gaps, strict=True)
    return any(margin and gap > 1 and not _is_at_least(n, gap) for n, margin, gap in axes)


def _is_at_least(length: int | torch.SymInt, least: int) -> bool:
    # Tracing takes every dynamic axis to be 2 or more, though it may be 1.
    return statically_known_true(length >= (least if isinstance(length, int) else max(least, 3)))
