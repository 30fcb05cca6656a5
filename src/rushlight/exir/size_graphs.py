"""Symbolic sizes as graph nodes that compute them from the sizes of other values."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from rushlight.errors import UnsupportedError
from rushlight.exir.graphs import insert_call


def expression_of(value: Any) -> Any:
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


def linear(expression: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """The parts of `scale * symbol + offset`, if the expression has that form."""
    offset, term = expression.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if symbol.is_symbol and scale > 0 else None


def dynamic_sizes(value: Any) -> Iterable[tuple[int | None, torch.SymInt]]:
    """A tensor's dynamic sizes with their axes, or a dynamic integer with None."""
    sizes = [(None, value)] if isinstance(value, torch.SymInt) else []
    sizes += enumerate(getattr(value, "shape", ()))  # type: ignore[arg-type]
    return [(axis, size) for axis, size in sizes if not expression_of(size).is_number]


class _Arithmetic(PythonReferenceAnalysis):
    """PyTorch's own would call `int` and `float`, which a node cannot answer."""

    @staticmethod
    def to_dtype(x: Any, dtype: torch.dtype) -> Any:
        return _called(torch.sym_float, x)

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _called(math.trunc, x)

    @staticmethod
    def floor_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _called(math.floor, x)

    @staticmethod
    def ceil_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _called(math.ceil, x)

    @staticmethod
    def round_to_int(x: Any, dtype: torch.dtype) -> Any:
        return _called(round, x)

    @staticmethod
    def trunc(x: Any) -> Any:
        return _called(torch.sym_float, _called(math.trunc, x))

    @staticmethod
    def floordiv(x: Any, y: Any) -> Any:
        return x // _nonzero(y)

    @staticmethod
    def mod(x: Any, y: Any) -> Any:
        return x % _nonzero(y)

    python_mod = mod


def _nonzero(divisor: Any) -> Any:
    """A condition is computed whole, even for sizes that an earlier part of it rules out."""
    if not isinstance(divisor, Proxy):
        return divisor
    return divisor.tracer.create_proxy(
        "call_function", torch.sym_ite, (divisor == 0, 1, divisor), {}
    )


def _called(function: Any, x: Any) -> Any:
    if isinstance(x, Proxy):
        return x.tracer.create_proxy("call_function", function, (x,), {})
    return function(x)


class SizeReader(GraphAppendingTracer):
    """Adds arithmetic on sizes ahead of one node."""

    def __init__(self, before: Node) -> None:
        super().__init__(before.graph)
        self._before = before
        self.known: dict[sympy.Symbol, Proxy] = {}

    def read(self, node: Node, axis: int | None, size: sympy.Expr) -> sympy.Symbol:
        """Make a size known. Gives its symbol, which is a new one unless the size is linear."""
        if axis is not None:
            node = insert_call(self._before, torch.ops.aten.sym_size.int, node, axis)
        actual: Any = Proxy(node, self)
        symbol, scale, offset = linear(size) or (sympy.Dummy(integer=True), 1, 0)
        if symbol not in self.known:
            self.known[symbol] = actual if (scale, offset) == (1, 0) else (actual - offset) // scale
        return symbol

    def compute(self, expression: sympy.Expr) -> Any:
        result = sympy_interp(_Arithmetic, self.known, expression)
        return result.node if isinstance(result, Proxy) else result

    def create_node(self, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> Node:  # type: ignore[override]
        return insert_call(self._before, target, *args)


def shape_from(operands: Sequence[Any], result: torch.Tensor) -> Graph:
    """A graph that takes values like `operands`, and gives the sizes of `result`."""
    graph = Graph()
    inputs = [graph.placeholder("operand") for _ in operands]
    for node, value in zip(inputs, operands, strict=True):
        node.meta["val"] = value
    output = graph.output(())
    reader, whole = SizeReader(output), {}
    for node, value in zip(inputs, operands, strict=True):
        for axis, size in dynamic_sizes(value):
            symbol = reader.read(node, axis, expression_of(size))
            if symbol.is_Dummy:
                whole[expression_of(size)] = symbol
    sizes = [expression_of(size).xreplace(whole) for size in result.shape]
    if not all(size.free_symbols <= set(reader.known) for size in sizes):
        raise UnsupportedError("a loop whose rows have a size that depends on data")
    output.args = ([reader.compute(size) for size in sizes],)
    graph.eliminate_dead_code()
    return graph
