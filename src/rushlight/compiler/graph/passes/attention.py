"""Recognises `softmax(f(q @ k)) @ v`, for any pointwise `f`, and makes it one reduction."""

import math

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.graph.expression import (
    ATTEND,
    ATTEND_OR_ZERO,
    DOT,
    GREATEST,
    Expr,
    Load,
    Reduce,
    arguments_of,
    reduce_over,
    where,
)
from rushlight.compiler.graph.index import Axis, Index, upper
from rushlight.compiler.graph.method import Method, Step, Tensor
from rushlight.compiler.graph.operators.normalization import softmax_element
from rushlight.compiler.graph.primitives import convert, mul
from rushlight.compiler.graph.term import Term, find, replace, rewrite, substitute

_LONGEST_CHAIN = 12


def recognise_attention(method: Method) -> None:
    regions = method.regions()
    for tensor in method.tensors:
        dot = _as_matmul(tensor)
        if dot is not None and tensor.formula is not None and tensor.formula.axes:
            attention = _Match(regions, regions[tensor]).attention(dot, tensor.formula.axes[-1])
            if attention is not None:
                tensor.map(lambda term: replace(term, dot, attention))  # noqa: B023
    method.tidy()


def _as_matmul(tensor: Tensor) -> Reduce | None:
    body = tensor.formula.body if tensor.formula else None
    is_matmul = isinstance(body, Reduce) and body.reducer is DOT and body.dtype == FLOAT32
    return body if isinstance(body, Reduce) and is_matmul and len(body.axes) == 1 else None


class _Match:
    def __init__(self, regions: dict[Step, int], region: int) -> None:
        self._regions, self._region = regions, region

    def _is_open(self, tensor: Tensor) -> bool:
        movable = self._regions[tensor] == self._region and not tensor.private
        return movable and tensor.formula is not None and not tensor.constant

    def _expanded(self, expr: Expr, smallest: int = 0) -> Expr:
        """With the pointwise tensors that it reads written out, if they are not smaller."""

        def write_out(part: Term) -> Expr | None:
            if not isinstance(part, Load) or not self._is_open(part.tensor):
                return None
            assert part.tensor.formula is not None
            if part.tensor.formula.reductions or upper(part.tensor.count) < smallest:
                return None
            return part.tensor.inlined(part.indices)

        for _ in range(_LONGEST_CHAIN):
            expr, before = rewrite(expr, write_out), expr
            if expr is before:
                break
        return expr

    def attention(self, dot: Reduce, column: Axis) -> Expr | None:
        (key,), value = dot.axes, dot.operands[1]
        weights = self._expanded(dot.operands[0])
        loads = [load for load in find(Load, weights) if self._is_open(load.tensor)]
        softmax = next((load for load in loads if key in load.free), None)
        score = None if softmax is None else _softmax_operand(softmax, key)
        if softmax is None or score is None or column not in value.free - score.free:
            return None
        size = upper(softmax.tensor.count)
        score = self._expanded(score, size)
        reducer = ATTEND
        if weights is not softmax:
            # PyTorch's own attention gives 0 for a row in which every key is masked.
            unmasked = reduce_over(GREATEST, [key], ~score.eq(-math.inf))
            flag = loads[0]
            if weights is not where(~flag, 0.0, softmax):
                return None
            if self._expanded(flag.tensor.inlined(flag.indices), size) is not unmasked:
                return None
            reducer = ATTEND_OR_ZERO
        matmuls = [
            load
            for load in find(Load, score)
            if self._is_open(load.tensor)
            and _as_matmul(load.tensor) is not None
            and key in load.free
        ]
        if len(matmuls) != 1:
            return None
        similarity = matmuls[0].tensor.inlined(matmuls[0].indices)
        assert isinstance(similarity, Reduce)
        if key in similarity.operands[0].free:
            return None
        queries, keys = similarity.operands
        direct = Reduce(FLOAT32, DOT, similarity.axes, queries, self._as_stored(keys))
        score = replace(score, matmuls[0], direct)
        return Reduce(FLOAT32, reducer, (key,), score, self._as_stored(value))

    def _as_stored(self, operand: Expr) -> Expr:
        """The kernel widens and scales what it reads, so no cache or shared head is copied."""
        if isinstance(operand, Load) and self._is_open(operand.tensor):
            element = operand.tensor.inlined(operand.indices)
            source, *others = arguments_of(convert, element) or arguments_of(mul, element) or [None]
            if isinstance(source, Load) and not find(Load, *others):
                return replace(element, source, self._as_stored(source))
        return operand


def _at(expr: Expr, key: Axis, position: Index) -> Expr:
    return substitute(expr, {key: position})


def _softmax_operand(load: Load, key: Axis) -> Expr | None:
    """The element whose softmax along `key` the load reads, if it reads one."""
    element = load.tensor.inlined(load.indices)
    candidates = [each for each in find(Load, element, stop=Reduce) if key in each.free]
    if len(candidates) != 1 or element.dtype != FLOAT32 or candidates[0].dtype != FLOAT32:
        return None
    own = candidates[0]
    expected = softmax_element(own, (key.extent,), lambda j: _at(own, key, j))
    return own if element is expected else None
