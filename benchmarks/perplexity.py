"""Perplexity as llama-perplexity takes it, for any function from token ids to logits."""

from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import ArrayLike

CHUNKS = 8
CHUNK_TOKENS = 512


def texts() -> dict[str, str]:
    """English of two kinds, which Debian and Python ship."""
    chapters = "execmodel", "objects", "exceptions", "types"
    return {
        "gpl": Path("/usr/share/common-licenses/GPL-3").read_text(),
        "python-reference": "\n".join(topics[name] for name in chapters),
    }


def perplexity(logits: Callable[[list[int]], ArrayLike], chunks: Sequence[list[int]]) -> float:
    """Each chunk starts afresh, and only the predictions made in its second half are scored."""
    losses = []
    for chunk in chunks:
        first = len(chunk) // 2
        rows = np.asarray(logits(chunk))[first:-1].astype(np.float64)
        rows -= rows.max(axis=1, keepdims=True)
        chosen = rows[np.arange(len(rows)), chunk[first + 1 :]]
        losses.append(np.log(np.exp(rows).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))
