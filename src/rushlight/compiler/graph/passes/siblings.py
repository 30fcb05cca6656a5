"""Merges the linear layers that read one input, such as Q, K and V, into one matmul."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.contraction import as_contraction
from rushlight.compiler.graph.expression import (
    Expr,
    Load,
    Reduce,
    arguments_of,
    as_expr,
    as_index,
    where,
)
from rushlight.compiler.graph.index import Axis, Index, clamp, flatten, prod, unflatten, upper
from rushlight.compiler.graph.method import Formula, Method, Step, Tensor, axes_for, users_of
from rushlight.compiler.graph.passes.canonicalise import canonicalise
from rushlight.compiler.graph.passes.constants import side_tensor, tabulated
from rushlight.compiler.graph.strides import by_stride, split
from rushlight.compiler.graph.term import Term, find, free, substitute, walk

_NO_BIAS, _NO_SCALE = as_expr(-0.0, FLOAT32), as_expr(1, FLOAT32)
_MOST_LAYERS = 4
_WHOLE_VECTORS = 32


class _Layer(NamedTuple):
    tensor: Tensor
    formula: Formula
    dot: Reduce
    column: Axis
    bias: Expr
    scale: Expr
    point: list[Index]
    """The formula's axes, in terms of those of the result's indices."""


def merge_siblings(method: Method) -> None:
    regions, users = method.regions(), users_of(method.steps)
    families: dict[object, list[_Layer]] = defaultdict(list)
    for tensor in method.tensors:
        is_free = not tensor.private and not any(map(_is_placed_copy, users[tensor]))
        if is_free and not tensor.constant and (layer := _as_layer(tensor)):
            rows, (left, right) = layer.formula.axes[:-1], layer.dot.operands
            kind = regions[tensor], rows, layer.dot.axes, left, _form(right, layer.column)
            families[kind].append(layer)
    merged = [family for family in families.values() if 1 < len(family) <= _MOST_LAYERS]
    for family in merged:
        _merge(family)
    if merged:
        method.tidy()
        canonicalise(method)


def _is_placed_copy(step: Step) -> bool:
    """A layer of its own could write straight to where this lies."""
    return (
        isinstance(step, Tensor)
        and step.private
        and isinstance(getattr(step.formula, "body", None), Load)
    )


def _as_layer(tensor: Tensor) -> _Layer | None:
    formula = as_contraction(tensor.formula)
    if formula is None or formula.is_attention or len(formula.k) != 1 or tensor.dtype != FLOAT32:
        return None
    dot, column = formula.reduction, formula.n
    if dot.dtype != FLOAT32 or formula.batch or column is None or column is not formula.axes[-1]:
        return None
    if not isinstance(column.extent, int) or column.extent % _WHOLE_VECTORS:
        return None
    biased, scale = arguments_of(primitives.mul, formula.body) or (formula.body, _NO_SCALE)
    total, bias = arguments_of(primitives.add, biased) or (biased, _NO_BIAS)
    loads = find(Load, dot.operands[1], bias, scale)
    if total is not dot or not all(each.tensor.constant for each in loads):
        return None
    # Columns are renumbered, so weights may depend on them only by one plain index.
    moving = (
        [i for i in each.indices if column in free(i)] for each in find(Load, dot.operands[1])
    )
    if column in walk(dot.operands[1], stop=Load) or any(m not in ([], [column]) for m in moving):
        return None
    point = _inverse(tensor, formula)
    if not point or not (bias.free | scale.free) <= {column}:
        return None
    return _Layer(tensor, formula, dot, column, bias, scale, point)


def _inverse(tensor: Tensor, formula: Formula) -> list[Index] | None:
    """Which point of a formula writes each element of its tensor."""
    indices = (flatten(formula.index, tensor.shape), *formula.axes)
    digits, terms = split(formula.axes, [as_expr(each) for each in indices])
    position, *axes = (as_index(each) or 0 for each in terms)
    order = by_stride(digits, position)
    extents = [digit.extent for digit in order]
    if position != flatten(order, extents) or prod(extents) != tensor.count:
        return None
    own = flatten(axes_for(tensor.shape), tensor.shape)
    values = dict(zip(order, unflatten(own, extents), strict=True))
    return [substitute(axis, values) for axis in axes]


def _form(term: object, column: Axis) -> object:
    """Equal for weights that are stored and quantized alike, and differ only along the column."""
    if not isinstance(term, Term) or column not in term.free:
        return term
    if isinstance(term, Load):
        dims = zip(term.tensor.shape, term.indices, strict=True)
        return term.dtype, *(None if index is column else (size, index) for size, index in dims)
    return tuple(_form(each, column) for each in term.args)


def _merge(layers: Sequence[_Layer]) -> None:
    first = layers[0]
    widths = [upper(layer.column.extent) for layer in layers]
    starts, unit = [0, *accumulate(widths)], math.gcd(*widths)
    column = Axis(first.column.args[0], starts[-1])

    def within(number: int, position: Index) -> Index:
        return clamp(position - starts[number], 0, widths[number] - 1)

    def chosen(position: Index, option: Callable[[int], Expr]) -> Expr:
        result = option(len(layers) - 1)
        for number in reversed(range(len(layers) - 1)):
            if option(number) is not result:
                is_before = as_expr(position // unit) < starts[number + 1] // unit
                result = where(is_before, option(number), result)
        return result

    def joined(*parts: Term) -> Term:
        """The same part of every layer's weights, as one."""
        part = parts[0]
        if first.column not in part.free:
            return part
        if not isinstance(part, Load):
            pairs = zip(*(each.args for each in parts), strict=True)
            return part.rebuild(*(joined(*p) if isinstance(p[0], Term) else p[0] for p in pairs))
        dim = part.indices.index(first.column)

        def element(*i: Index) -> Expr:
            def option(n: int) -> Expr:
                return Load(
                    part.dtype, parts[n].args[1], *i[:dim], within(n, i[dim]), *i[dim + 1 :]
                )

            return chosen(i[dim], option)

        shape = (*part.tensor.shape[:dim], column.extent, *part.tensor.shape[dim + 1 :])
        table = side_tensor(first.tensor, shape, part.dtype, element)
        return Load(part.dtype, table, *part.indices[:dim], column, *part.indices[dim + 1 :])

    dot = Reduce(*first.dot.args[:4], joined(*(layer.dot.operands[1] for layer in layers)))

    def by_column(parts: Sequence[Expr]) -> Expr:
        options = (
            substitute(p, {layers[n].column: within(n, column)}) for n, p in enumerate(parts)
        )
        part = chosen(column, list(options).__getitem__)
        return tabulated(first.tensor, part, [column]) if part.free else part

    bias = by_column([each.bias for each in layers])
    scale = by_column([each.scale for each in layers])
    body = dot if bias is _NO_BIAS else dot + bias
    axes = (*first.formula.axes[:-1], column)
    formula = Formula(axes, axes, body if scale is _NO_SCALE else body * scale)
    # The layers' common parent, unless that is the whole model.
    parent = first.tensor.origin.rpartition(".")[0]
    origin = parent if " in " in parent else first.tensor.origin
    whole = Tensor(tuple(axis.extent for axis in axes), FLOAT32, formula, origin=origin)
    for layer, start in zip(layers, starts, strict=False):
        element = whole[*layer.point[:-1], layer.point[-1] + start]
        index = axes_for(layer.tensor.shape)
        layer.tensor.definition = Formula(
            tuple(i for i in index if isinstance(i, Axis)), index, element
        )
