"""A fact about max pooling that quantizers and backends both need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def may_pool_only_padding(lengths: Sequence[Any], padding: Any, dilation: Any) -> bool:
    """Whether a dilated window can step over the whole input, and so give minus infinity."""
    margins, gaps = (np.broadcast_to(each, len(lengths)).tolist() for each in (padding, dilation))
    axes = zip(lengths, margins, gaps, strict=True)
    return any(margin and gap > 1 and not _is_at_least(n, gap) for n, margin, gap in axes)


def _is_at_least(length: int | torch.SymInt, least: int) -> bool:
    # Tracing takes every dynamic axis to be 2 or more, though it may be 1.
    return statically_known_true(length >= (least if isinstance(length, int) else max(least, 3)))
