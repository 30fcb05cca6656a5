"""Operators that only move elements."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from rushlight.backends.partitioning import need
from rushlight.backends.xnnpack.builder import (
    Builder,
    Operand,
    Size,
    is_static,
    regrouped,
    same_shape,
)
from rushlight.backends.xnnpack.rules.table import aten, rule
from rushlight.exir.traits import RESHAPES
from rushlight.formats.xnnpack import nodes


@rule(aten.clone.default, aten.alias_copy.default, aten.expand_copy.default)
def _same(builder: Builder, x: Operand, *options: object) -> Operand:
    need(same_shape(x.shape, builder.result.shape), "it broadcasts")
    return x


@rule(*RESHAPES)
def _reshape(builder: Builder, x: Operand, *options: object) -> Operand:
    return builder.reshape(x, builder.result.shape)


@rule(aten.permute_copy.default)
def _permute(builder: Builder, x: Operand, dims: list[int]) -> Operand:
    return x.permuted(dims)


def _part(builder: Builder, x: Operand, dim: int, start: Size, length: Size) -> Operand:
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    if same_shape(shape, x.shape):
        return x
    need(is_static(start, length), "its bounds vary")
    if x.data is not None:
        return regrouped(x, lambda data: data.narrow(dim, start, length))
    offsets = [int(start) if axis == dim else 0 for axis in x.order]
    sizes = [int(shape[axis]) if is_static(shape[axis]) else 0 for axis in x.order]
    operation = partial(nodes.StaticSlice, x.rank, offsets, sizes, builder.id_of(x, x.order))
    return builder.add(operation, x.order, shape)


def _position(index: Any, size: Size) -> Size:
    need(is_static(index), "its bounds vary")
    need(index >= 0 or is_static(size), "it counts from the end of a dynamic axis")
    return index if index >= 0 else max(index + size, 0)


@rule(aten.slice_copy.Tensor)
def _slice(builder: Builder, x: Operand, dim: int, start: Any, end: Any, step: Any) -> Operand:
    need(is_static(step) and step == 1, "it has a step")
    first = _position(0 if start is None else start, x.shape[dim])
    return _part(builder, x, dim % x.rank, first, builder.result.shape[dim])


@rule(aten.select_copy.int)
def _select(builder: Builder, x: Operand, dim: int, index: Any) -> Operand:
    part = _part(builder, x, dim % x.rank, _position(index, x.shape[dim]), 1)
    return builder.reshape(part, builder.result.shape)


@rule(aten.split_with_sizes_copy.default)
def _split(builder: Builder, x: Operand, sizes: list[Size], dim: int) -> list[Operand]:
    pairs = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return [_part(builder, x, dim % x.rank, start, size) for start, size in pairs]


@rule(aten.cat.default)
def _concatenate(builder: Builder, parts: Sequence[Operand], dim: int) -> Operand:
    dim %= parts[0].rank
    order = max((each.order for each in parts), key=lambda order: list(order) != sorted(order))

    def joined(group: Sequence[Operand]) -> Operand:
        if len(group) == 1:
            return group[0]
        *ids, fifth = [builder.id_of(each, order) for each in (*group, *[None] * (5 - len(group)))]
        kind: Any = nodes.CONCATENATIONS[len(group)]
        shape = list(group[0].shape)
        shape[dim] = sum(each.shape[dim] for each in group)
        return builder.add(partial(kind, order.index(dim), *ids, input5_id=fifth), order, shape)

    while len(parts) > 1:
        parts = [joined(parts[start : start + 5]) for start in range(0, len(parts), 5)]
    return parts[0]


@rule(aten.constant_pad_nd.default)
def pad(builder: Builder, x: Operand, sizes: Sequence[Any], value: Any) -> Operand:
    need(is_static(*sizes) and isinstance(value, int | float), "its margins or its value vary")
    for position, size in enumerate(sizes):
        if size < 0:
            dim = x.rank - 1 - position // 2
            need(not is_static(x.shape[dim]) or x.shape[dim] > -size, "it crops a whole axis")
            x = _part(builder, x, dim, 0 if position % 2 else -size, x.shape[dim] + size)
    margins = [max(size, 0) for size in sizes] + [0] * (2 * x.rank - len(sizes))
    if not any(margins):
        return x
    before, after = margins[::2][::-1], margins[1::2][::-1]
    operation = partial(
        nodes.StaticConstantPad,
        [before[dim] for dim in x.order],
        [after[dim] for dim in x.order],
        value,
        builder.id_of(x, x.order),
    )
    return builder.add(operation, x.order, [*map(sum, zip(x.shape, before, after, strict=True))])
