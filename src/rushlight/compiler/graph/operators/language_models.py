"""ExecuTorch's `llama` operators. Their tensors are [batch, position, head, width]."""

import math

from rushlight.compiler.dtypes import FLOAT32, is_float
from rushlight.compiler.graph.expression import as_expr, cast, where
from rushlight.compiler.graph.index import Index, Symbolic, minimum, upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    checked_index,
    counted,
    require,
    require_equal,
    require_same_shape,
)
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.indexing import updated
from rushlight.compiler.graph.operators.linear import matmul_sums
from rushlight.compiler.graph.operators.normalization import softmax
from rushlight.compiler.graph.operators.quantized import dequantize
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, replaced, transpose


def _require_rank_4(*tensors: Tensor) -> None:
    for each in tensors:
        require(each.rank == 4, f"its tensors must have rank 4, not {each.rank}")


def _within(start: Index, count: Index, capacity: Index) -> Index:
    """`start`, once `count` positions from there are known to fit."""
    require(isinstance(start, int | Symbolic), "the start position must be an integer")
    fits = (as_expr(start) >= 0) & (as_expr(start) <= capacity - count)
    require(fits, f"{{}} tokens from position {{}} do not fit in {upper(capacity)}", count, start)
    return start if isinstance(start, int) else counted(as_expr(start), upper(capacity))


def _require_storable(new: Tensor, cache: Tensor) -> None:
    _require_rank_4(new, cache)
    require(new.dtype == cache.dtype, f"a cache of {cache.dtype} cannot take {new.dtype}")
    require_same_shape(replaced(new.shape, 1, 0), replaced(cache.shape, 1, 0), "value and cache")


def _appended(new: Tensor, cache: Tensor, start: Index) -> Tensor:
    _require_storable(new, cache)
    first = _within(start, new.shape[1], cache.shape[1])
    return updated(cache, new.shape, lambda b, n, *i: ((b, first + n, *i), new[b, n, *i]))


@operator("llama::update_cache.out", changes=[1])
def update_cache(new: Tensor, cache: Tensor, start: Index) -> list[Tensor]:
    """The first result is a placeholder."""
    return [filled((1,), 0, new.dtype), _appended(new, cache, start)]


@operator("llama::update_cache_with_indices.out", changes=[1])
def update_ring(new: Tensor, cache: Tensor, start: Index, positions: Tensor) -> list[Tensor]:
    _require_storable(new, cache)
    require_same_shape(positions.shape, new.shape[:2], "the positions and the value")
    changed = updated(
        cache,
        new.shape,
        lambda b, n, *i: ((b, checked_index(positions[b, n], cache.shape[1]), *i), new[b, n, *i]),
    )
    return [filled((1,), 0, new.dtype), changed]


def _fixed(size: Index) -> int:
    """A file leaves every size of a dynamic tensor open, though heads never vary."""
    require_equal(size, upper(size), "a size of the heads and its bound")
    require(upper(size) > 0, "the heads cannot be empty")
    return upper(size)


def _by_query_head(x: Tensor, heads: int, count: Index) -> Tensor:
    """The first `count` positions as [batch, head, position, width]. Neighbours share a head."""
    batch, own, width = x.shape[0], _fixed(x.shape[2]), _fixed(x.shape[3])
    require(heads % own == 0, f"{heads} query heads cannot share {own} key heads")
    group = heads // own
    return compute((batch, heads, count, width), FLOAT32, lambda b, h, n, i: x[b, n, h // group, i])


@operator("llama::custom_sdpa.out")
def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Index,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """A mask covers every key. Without one, keys end at the last query. Dropout is ignored."""
    _require_rank_4(query, keys, values)
    require(all(is_float(each.dtype) for each in (query, keys, values)), "it takes floats")
    require_same_shape(keys.shape[:3], values.shape[:3], "the keys and the values")
    count, heads, seen = query.shape[1], _fixed(query.shape[2]), keys.shape[1]
    if mask is None:
        start = _within(start, count, seen)
        seen = minimum(start + count, seen)
    else:
        require(is_float(mask.dtype) and not causal, "a mask must be floats, and not causal")
        require_same_shape(mask.shape, (count, seen), "the mask and the scores")
    scale = 1 / math.sqrt(_fixed(query.shape[3])) if scale is None else scale

    queries = _by_query_head(query, heads, count)
    scores = matmul_sums(queries, transpose(_by_query_head(keys, heads, seen), 2, 3))

    def masked(b: Index, h: Index, row: Index, key: Index) -> object:
        score = scores[b, h, row, key] * scale
        if mask is not None:
            return score + cast(mask[row, key], FLOAT32)
        return where(as_expr(key) <= start + row, score, -math.inf) if causal else score

    weights = softmax(compute(scores.shape, FLOAT32, masked), -1, False)
    mixed = matmul_sums(weights, _by_query_head(values, heads, seen))
    return converted(transpose(mixed, 1, 2), query.dtype)


@operator("llama::sdpa_with_kv_cache.out", changes=[3, 4])
def cached_attention(
    query: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Index,
    count: Index,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    keys, values = _appended(new_keys, keys, start), _appended(new_values, values, start)
    return [attention(query, keys, values, start, mask, dropout, causal, scale), keys, values]


@operator("llama::custom_quantized_sdpa.out")
def quantized_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Index,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    query_zeros: Tensor | None,
    query_scales: Tensor | None,
    key_zeros: Tensor | None,
    key_scales: Tensor | None,
    value_zeros: Tensor | None,
    value_scales: Tensor | None,
    heads_first: bool,
) -> Tensor:
    def arranged(x: Tensor) -> Tensor:
        return transpose(x, 1, 2) if heads_first else x

    def floats(x: Tensor, zeros: Tensor | None, scales: Tensor | None) -> Tensor:
        require(scales is not None, "it needs scales for the queries, keys and values")
        return arranged(dequantize(x, (1, 1, 1, None), scales, zeros))

    operands = (
        floats(query, query_zeros, query_scales),
        floats(keys, key_zeros, key_scales),
        floats(values, value_zeros, value_scales),
    )
    return arranged(attention(*operands, start, mask, dropout, causal, scale))
