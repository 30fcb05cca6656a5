"""Concatenation and padding. The parts are written in place by whatever computes them."""

from collections.abc import Sequence
from functools import reduce

from rushlight.compiler.graph.index import Index, maximum
from rushlight.compiler.graph.method import Assembly, Shape, Tensor, private
from rushlight.compiler.graph.operators.conditions import (
    dimension,
    require,
    require_equal,
    require_same_shape,
)
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import Scalar, promoted
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, narrow, replaced, unsqueeze


def _assembled(shape: Sequence[Index], pieces: Sequence[tuple[Tensor, Shape]]) -> Tensor:
    dtype = pieces[0][0].dtype
    kept = [(private(piece), corner) for piece, corner in pieces if 0 not in piece.shape]
    if not kept:
        return filled(shape, 0, dtype)
    return Tensor(tuple(shape), dtype, Assembly(*zip(*kept, strict=True)))


@operator("cat.out")
def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    require(len(tensors) > 0, "there is nothing to concatenate")
    dtype = reduce(promoted, (each.dtype for each in tensors))
    # PyTorch skips tensors of shape [0], whatever the rank of the others.
    parts = [each for each in tensors if each.shape != (0,)] or tensors[:1]
    if len(parts) == 1:
        return converted(parts[0], dtype)
    first = parts[0]
    require(all(part.rank > 0 for part in parts), "scalars cannot be concatenated")
    dim = dimension(dim, first.rank)
    pieces, end = [], 0
    for part in parts:
        require_equal(part.rank, first.rank, "the ranks of the parts")
        require_same_shape(replaced(part.shape, dim, 0), replaced(first.shape, dim, 0), "the parts")
        pieces.append((converted(part, dtype), replaced((0,) * first.rank, dim, end)))
        end += part.shape[dim]  # type: ignore[assignment]
    return _assembled(replaced(first.shape, dim, end), pieces)


@operator("stack.out")
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concatenate([unsqueeze(each, dim) for each in tensors], dim)


def padded(x: Tensor, margins: Sequence[tuple[Index, Index]], value: Scalar = 0) -> Tensor:
    """`x` with a margin before and after each dimension. A negative margin crops."""
    for dim, (before, after) in enumerate(margins):
        start, cut = maximum(-before, 0), maximum(-after, 0)
        if start != 0 or cut != 0:
            x = narrow(x, dim, start, x.shape[dim] - start - cut)
    grown = [(maximum(before, 0), maximum(after, 0)) for before, after in margins]
    if all(pair == (0, 0) for pair in grown):
        return x
    corner = tuple(before for before, _ in grown)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, grown, strict=True))
    pieces = [(x, corner)]
    for dim, (before, after) in enumerate(grown):
        for start, size in ((0, before), (before + x.shape[dim], after)):
            border = filled((*x.shape[:dim], size, *shape[dim + 1 :]), value, x.dtype)
            pieces.append((border, (*corner[:dim], start) + (0,) * (x.rank - dim - 1)))
    return _assembled(shape, pieces)


@operator("constant_pad_nd.out")
def constant_pad(x: Tensor, pad: Sequence[Index], value: Scalar) -> Tensor:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.rank, f"{pad} does not pad rank {x.rank}")
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return padded(x, [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1], value)  # type: ignore[operator]
