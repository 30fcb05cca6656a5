"""Corrections to PyTorch's rules for sizes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_impls
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

ARITHMETIC = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge")
_OPERATORS_WITH_SHORTCUTS = {
    *("batch_norm", "instance_norm", "bilinear", "_trilinear", "scaled_dot_product_attention"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "adaptive_avg_pool1d", "adaptive_avg_pool2d"),
    *("cdist", "_cdist_forward", "adaptive_max_pool1d", "adaptive_max_pool2d", "max_pool1d"),
    "index_fill",
}
_SEVERAL = ValueRanges(2, int_oo)


@contextmanager
def broadcasting_masked_select() -> Iterator[None]:
    """PyTorch bounds the result by the size of the input, though the mask may be larger."""
    operator, rules = torch.ops.aten.masked_select.default, fake_impls.op_implementations_dict
    rule = rules[operator]

    def broadcast_first(mode: Any, _: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
        with mode:
            x = x.expand(torch.broadcast_shapes(x.shape, mask.shape))
        return rule(mode, operator, x, mask)

    rules[operator] = broadcast_first
    try:
        yield
    finally:
        rules[operator] = rule


def allowing_functions(allowed: Callable[..., tuple], verifier: Any) -> tuple:
    """PyTorch traces the logarithm of a size, and then its own verifier refuses the program."""
    return *allowed(verifier), FunctionType  # The emitter names any that it does not know.


def from_true_minima(refine: Callable[..., None], shapes: ShapeEnv, relation: Any) -> None:
    """Tracing takes every dynamic axis to be 2 or more, so from `start + length <= 8` it would
    assert that `start <= 6`, and refuse a last step of one."""
    symbols, ranges = relation.free_symbols, shapes.var_to_range
    axes = [s for s in symbols if not shapes.is_unbacked_symint(s) and s in ranges]
    assumed = {s: ranges[s] for s in axes if ranges[s].lower == 2 and len(axes) < len(symbols)}
    ranges.update({s: ValueRanges(0, known.upper) for s, known in assumed.items()})
    try:
        refine(shapes, relation)
    finally:
        ranges.update({s: ranges[s] & known for s, known in assumed.items()})


def remembered(
    results: dict[Any, SymNode], operation: Any, left: SymNode, right: SymNode
) -> SymNode:
    """Tracing works out the same few sizes and strides for every tensor. This does each once."""
    if left.pytype is not int or getattr(right, "pytype", None) is not int:
        return operation(left, right)
    # A result belongs to the graph that was being traced when it was made.
    tracer = getattr(get_proxy_mode(), "tracer", None)
    key = tracer, id(left.shape_env), left.expr, right.expr
    if key not in results:
        results[key] = operation(left, right)
    return results[key]


def without_shortcuts(guard_bool: Callable[..., bool], node: SymNode, file: str, line: int) -> bool:
    """PyTorch's layers ask whether an axis is empty, or of size 1, to choose a kernel.

    Where the size depends on data, as in `x[mask]`, tracing cannot tell. The general path is right
    for every size, so they get that one. A model's own question is never answered in this way.
    """
    if node.hint is None and not _OPERATORS_WITH_SHORTCUTS.isdisjoint(_running()):
        verdict = bound_sympy(node.expr, _ranges_of_several(node))
        if verdict.is_singleton():
            return bool(verdict.lower)
    return guard_bool(node, file, line)


def _running() -> list[str]:
    """The ATen operators that are being called now."""
    operators = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is OpOverload.__call__.__code__:
            operators.append(frame.f_locals["self"])
        frame = frame.f_back
    return [each._opname for each in operators if each.namespace == "aten"]


def _ranges_of_several(node: Any) -> dict[Any, ValueRanges]:
    """The ranges of a question's symbols, if each count that comes from data is 2 or more."""
    shapes, ranges = node.shape_env, {}
    for symbol in node.expr.free_symbols:
        known = shapes.var_to_range[symbol]
        is_count = shapes.is_unbacked_symint(symbol) and known.lower >= 0 and known.upper >= 2
        ranges[symbol] = known & _SEVERAL if is_count else known
    return ranges
