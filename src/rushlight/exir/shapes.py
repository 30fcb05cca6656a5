"""The bounds of dynamic sizes, which the file plans its memory for."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges, bound_sympy

from rushlight.exir import graphs
from rushlight.exir.graphs import value_of
from rushlight.exir.ranges.coverage import Coverage
from rushlight.exir.ranges.declaration import LARGEST
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.points import every_point_for
from rushlight.exir.size_graphs import dynamic_sizes, expression_of, linear

aten = torch.ops.aten

_INTERVAL_RULES = {
    getattr(operator, name): getattr(SymPyValueRangeAnalysis, name)
    for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge")
}
# These give at most one entry for each element of their operands, broadcast together.
_SELECTIONS = {
    aten.nonzero.default,
    aten.masked_select.default,
    aten._unique2.default,
    aten.unique_dim.default,
    aten.unique_consecutive.default,
}


class Sizes:
    """The symbols of one trace, with the ranges that the file will hold them to."""

    def __init__(self, program: ExportedProgram, coverage: Coverage) -> None:
        self._program, self._coverage = program, coverage
        shape_env = graphs.fake_mode_of(program.graph).shape_env
        self._traced = {
            **(shape_env.var_to_range if shape_env else {}),
            **program.range_constraints,
        }
        self._ranges: dict[sympy.Symbol, ValueRanges] = {}
        inputs = graphs.traced_inputs(program)
        for axis, allowed in coverage.limits.items():
            if line := linear(expression_of(axis.size_in(inputs))):
                symbol, scale, offset = line
                least = -((offset - allowed.minimum) // scale)
                is_open = allowed.maximum == LARGEST
                greatest = int_oo if is_open else (allowed.maximum - offset) // scale
                self._ranges.setdefault(symbol, ValueRanges(least, greatest))
        self._bound_data_dependent_sizes(program.graph)

    def upper_bound(self, size: int | torch.SymInt) -> int | None:
        """The largest value that a size can take, or None if nothing limits it."""
        upper = self._limits_of(size).upper
        return int(upper) if upper < LARGEST - 1 else None

    def bounds(self, number: Any) -> tuple[int | None, int | None]:
        """The least and the greatest value of an integer that follows from the inputs' sizes."""
        if not isinstance(number, torch.SymInt) or has_free_unbacked_symbols(number):
            return None, None
        limits = self._limits_of(number)
        least, greatest = (int(n) if abs(n) < 2**53 else None for n in (limits.lower, limits.upper))
        return least, greatest

    def _limits_of(self, size: int | torch.SymInt) -> ValueRanges:
        """By interval arithmetic, or where that finds no limit, as for a root, by trying all."""
        limits = self._range_of(expression_of(size), self._traced | self._ranges)
        declaration = self._coverage.declaration
        if limits.upper < LARGEST - 1 or not declaration.extents:
            return limits
        formula = InputSizes.of_program(self._program, declaration.extents).formula(size)
        if formula is None or (points := every_point_for(declaration, formula)) is None:
            return limits
        values = points.values(formula)
        return ValueRanges(int(values.min()), int(values.max()))

    def always_holds(self, condition: Any) -> bool:
        """Whether the ranges of the inputs and the bounds of tensors already ensure a condition."""
        if isinstance(condition, Node) and not _is_unchecked(condition):
            expression = expression_of(value_of(condition))
            return self._range_of(expression, self._ranges).lower == sympy.true
        return self._interval(condition).lower == sympy.true

    def _interval(self, value: Any) -> ValueRanges:
        # Tracing takes these assertions for granted, so its own expressions prove nothing.
        if not isinstance(value, Node):
            return ValueRanges.wrap(value)
        if value.target is aten.sym_size.int:
            upper = self.upper_bound(value_of(value))
            return ValueRanges(0, int_oo if upper is None else upper)
        if rule := _INTERVAL_RULES.get(value.target):
            return rule(*map(self._interval, value.args))
        if isinstance(value_of(value), bool | torch.SymBool):
            return ValueRanges.unknown_bool()
        return ValueRanges.unknown()

    @staticmethod
    def _range_of(expression: Any, ranges: dict[sympy.Symbol, ValueRanges]) -> ValueRanges:
        return bound_sympy(
            expression, {s: ranges[s] for s in expression.free_symbols & set(ranges)}
        )

    def _bound_data_dependent_sizes(self, graph: Graph) -> None:
        """Tracing knows a limit only where it is a constant. These follow from other sizes."""
        for node in graph.nodes:
            bodies = graphs.bodies_of(node)
            for body in bodies:
                self._bound_data_dependent_sizes(body.graph)
            for size, limits in _limits_set_by(node, bodies):
                line = linear(expression_of(size))
                bounds: Any = [self.upper_bound(limit) for limit in limits]
                if line and has_free_unbacked_symbols(line[0]) and None not in bounds:
                    symbol, scale, offset = line
                    known = self._range_of(symbol, self._traced)
                    upper = max((max(bounds) - offset) // scale, known.lower)
                    self._traced[symbol] = ValueRanges(known.lower, min(known.upper, upper))


def _limits_set_by(node: Node, bodies: list[GraphModule]) -> Iterator[tuple[Any, list[Any]]]:
    """Sizes, each with others whose largest it cannot pass once the node has run."""
    result: Any = node.meta.get("val")
    fresh = node.meta.get("unbacked_bindings", ())
    if node.target is aten._assert_scalar.default and isinstance(test := node.args[0], Node):
        sides = value_of(test.args)
        if test.target in (operator.le, operator.lt, operator.eq):
            yield sides[0], [sides[1]]
        if test.target in (operator.ge, operator.gt, operator.eq):
            yield sides[1], [sides[0]]
    elif node.target in _SELECTIONS:
        shape = torch.broadcast_shapes(*(value_of(each).shape for each in node.all_input_nodes))
        yield from ((symbol, [math.prod(shape)]) for symbol in fresh)
    elif node.target is aten.index.Tensor:
        indices = [each for each in value_of(node.args[1]) if each is not None]
        if all(each.dtype in (torch.bool, torch.uint8) for each in indices):
            yield from ((symbol, [indices[0].numel()]) for symbol in fresh)
    elif node.target is aten.slice_copy.Tensor:
        source, axis, *_ = value_of(tuple(graphs.arguments_of(node).values()))
        yield result.shape[axis], [source.shape[axis]]
    elif node.target is torch.ops.higher_order.cond:
        branches = [value_of(graphs.results(body.graph)) for body in bodies]
        for merged, *choices in zip(result, *branches, strict=True):
            for place, size in dynamic_sizes(merged):
                yield size, [each if place is None else each.shape[place] for each in choices]


def is_static(tensor: torch.Tensor) -> bool:
    return all(expression_of(size).is_number for size in tensor.shape)


def _is_unchecked(node: Node) -> bool:
    """Whether a number comes from data, or from an input size that no one symbol determines."""
    if node.target is aten._local_scalar_dense.default:
        return True
    value = node.meta.get("val")
    if node.op == "placeholder" or node.target is operator.getitem or torch.is_tensor(value):
        sizes = [size for _, size in dynamic_sizes(value)] if node.op == "placeholder" else []
        composite = not all(linear(expression_of(size)) for size in sizes)
        return composite or has_free_unbacked_symbols(value)
    return any(map(_is_unchecked, node.all_input_nodes))
