"""Formulas in the sizes of a method's inputs: reading them from a trace, and showing them."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from rushlight.exir import graphs
from rushlight.exir.examples import Axis
from rushlight.exir.size_graphs import expression_of, linear


class InputSizes:
    """Translates a trace's own symbols into those of the axes that they stand for."""

    def __init__(self, traced_inputs: list[Any], axes: Iterable[Axis]) -> None:
        self.traced = {axis: axis.size_in(traced_inputs) for axis in axes}
        self._meanings: dict[sympy.Symbol, sympy.Expr] = {}
        symbolic = {axis: size for axis, size in self.traced.items() if hasattr(size, "node")}
        self._shape_env = next((size.node.shape_env for size in symbolic.values()), None)
        # An axis starts with a symbol of its own, which tracing may later find to equal another.
        for axis, size in symbolic.items():
            if size.node._expr.is_symbol:
                self._meanings.setdefault(size.node._expr, axis.symbol)
        for axis, size in symbolic.items():
            if line := linear(expression_of(size)):
                symbol, scale, offset = line
                self._meanings.setdefault(symbol, FloorDiv(axis.symbol - offset, scale))

    @classmethod
    def of_program(cls, program: ExportedProgram, axes: Iterable[Axis]) -> InputSizes:
        return cls(graphs.traced_inputs(program), axes)

    def formula(self, value: Any) -> Any:
        """A size or a condition, or None if it depends on more than the inputs' sizes."""
        expression = value if isinstance(value, sympy.Basic) else expression_of(value)
        if self._shape_env and not expression.free_symbols <= self._meanings.keys():
            expression = self._shape_env.replace(expression)
        if not expression.free_symbols <= self._meanings.keys():
            return None
        return expression.xreplace(self._meanings)

    def relations(self) -> list[sympy.Basic]:
        """What the trace fixed or tied together."""
        found = (sympy.Eq(axis.symbol, self.formula(size)) for axis, size in self.traced.items())
        return [relation for relation in found if relation is not sympy.true]


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        return self._names[expr]

    def _print_Not(self, expr: sympy.Expr) -> str:
        return f"not ({self._print(expr.args[0])})"

    def _print_Identity(self, expr: sympy.Expr) -> str:
        return f"({self._print(expr.args[0])})"


def as_python(formula: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    """As the model's source would have it."""
    return _Printer(names).doprint(formula)
