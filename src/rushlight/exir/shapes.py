"""Dynamic sizes: their symbols, ranges and bounds."""

import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges, bound_sympy

from rushlight.exir import graphs
from rushlight.exir.graphs import value_of
from rushlight.exir.size_graphs import dynamic_sizes, expression_of, linear
from rushlight.formats.metadata import Extent, InputInfo, Range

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
_LARGEST_INT = 2**63 - 1


class Sizes:
    """The symbols of one method, with the ranges that the file will hold them to."""

    def __init__(self, program: ExportedProgram) -> None:
        self._shape_env = graphs.fake_mode_of(program.graph).shape_env
        self._traced = {
            **(self._shape_env.var_to_range if self._shape_env else {}),
            **program.range_constraints,
        }
        self._ranges: dict[sympy.Symbol, ValueRanges] = {}
        self._names: dict[sympy.Expr, str] = {}
        self.symbols: dict[str, Range] = {}
        self.inputs: list[InputInfo] = []
        self._declare_inputs(program)
        self._bound_data_dependent_sizes(program.graph)

    def upper_bound(self, size: int | torch.SymInt) -> int | None:
        """The largest value that a size can take, or None if nothing limits it."""
        upper = self._range_of(expression_of(size), self._traced | self._ranges).upper
        return int(upper) if upper < _LARGEST_INT - 1 else None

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

    def _declare_inputs(self, program: ExportedProgram) -> None:
        # Sizes that follow from other symbols come last, once those symbols have ranges.
        for name, _, axis, size in sorted(
            dynamic_inputs(program), key=lambda a: (not linear(expression_of(a[3])), a[2] is None)
        ):
            self._declare(size, name, axis)
        for name, node in zip(input_names(program), graphs.user_inputs(program), strict=True):
            value = node.meta.get("val")
            shape = list(map(self._extent, value.shape)) if torch.is_tensor(value) else None
            number = self._extent(value) if isinstance(value, torch.SymInt) else None
            self.inputs.append(InputInfo(name, shape, number if type(number) is Extent else None))

    def _declare(self, size: torch.SymInt, input_name: str, axis: int | None) -> None:
        symbol, scale, offset = linear(expression_of(size)) or (expression_of(size), 1, 0)
        if symbol in self._names:
            return
        declared = self._declared_name(symbol)
        limits = self._range_of(symbol, self._traced | self._ranges)
        lower, upper = max(limits.lower, 0), limits.upper
        if (derived := self._traced.get(expression_of(size))) and symbol.is_symbol:
            # The range of a derived size has the minimum as declared. Its symbol's starts at 2.
            lower = max(-((offset - derived.lower) // scale), 0)
        if axis is None:  # A number takes no memory, so it needs no maximum.
            lower = max(limits.lower, -_LARGEST_INT)
        elif lower == 2 and not declared and (upper == int_oo or self._sources(symbol)):
            lower = 1  # Tracing assumes 2 where the user said nothing, and PyTorch then accepts 1.
        if upper == int_oo and axis is not None:
            upper = (size.node.hint - offset) // scale
            warnings.warn(
                f"Axis {axis} of input {input_name!r} is dynamic but has no maximum, so the "
                f"example's size, {size.node.hint}, is its limit. To allow more, declare it as "
                f"torch.export.Dim({declared or 'size'!r}, max=...).",
                stacklevel=2,
            )
        name = declared or str(symbol)
        self._names[symbol] = name
        self.symbols[name] = Range(int(lower), int(min(upper, _LARGEST_INT)))
        if symbol.is_symbol:
            self._ranges[symbol] = ValueRanges(lower, upper)

    def _sources(self, symbol: sympy.Expr) -> list[Any]:
        """Where tracing met a symbol. A program loaded from a .pt2 no longer knows."""
        return self._shape_env.var_to_sources.get(symbol, []) if self._shape_env else []

    def _declared_name(self, symbol: sympy.Expr) -> str | None:
        """The name of the user's `Dim`."""
        for source in self._sources(symbol):
            name = self._shape_env.source_name_to_debug_name.get(source.name, source.name)  # type: ignore[union-attr]
            if name.isidentifier():
                return name
        return None

    def _extent(self, size: int | torch.SymInt) -> int | Extent:
        expression = expression_of(size)
        if expression.is_number:
            return int(expression)
        symbol, scale, offset = linear(expression) or (expression, 1, 0)
        return Extent(self._names[symbol], scale, offset)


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


def input_names(program: ExportedProgram) -> list[str]:
    """A name for each flat input: the parameter's, followed by the path into a container."""
    nodes, tree = graphs.user_inputs(program), program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(nodes, tree)
    signature = program.module_call_graph[0].signature
    parameters = signature.forward_arg_names if signature else None
    if not parameters:
        return [node.name for node in nodes]
    return [
        name + pytree.keystr(path)
        for name, value in [*zip(parameters, args, strict=False), *kwargs.items()]
        for path, _ in pytree.tree_leaves_with_path(value)
    ]


def dynamic_inputs(
    program: ExportedProgram,
) -> Iterator[tuple[str, Node, int | None, torch.SymInt]]:
    for name, node in zip(input_names(program), graphs.user_inputs(program), strict=True):
        for axis, size in dynamic_sizes(node.meta.get("val")):
            yield name, node, axis, size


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
