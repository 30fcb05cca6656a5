"""Dynamic sizes: their symbols, ranges and bounds, and what a model assumes about them."""

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.proxy import GraphAppendingTracer
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import SymPyValueRangeAnalysis, ValueRanges, bound_sympy

from rushlight.errors import UnsupportedError
from rushlight.exir import graphs
from rushlight.exir.graphs import insert_call, value_of
from rushlight.formats.metadata import Extent, InputInfo, Range

aten = torch.ops.aten

_INTERVAL_RULES = {
    getattr(operator, name): getattr(SymPyValueRangeAnalysis, name)
    for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge")
}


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

    def upper_bound(self, size: int | torch.SymInt) -> int | None:
        """The largest value that a size can take, or None if nothing limits it."""
        upper = self._range_of(_expression(size), self._traced | self._ranges).upper
        return int(upper) if upper < int_oo else None

    def always_holds(self, condition: Any) -> bool:
        """Whether the ranges of the inputs and the bounds of tensors already ensure a condition."""
        if isinstance(condition, Node) and not _is_unchecked(condition):
            expression = _expression(value_of(condition))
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

    def _declare_inputs(self, program: ExportedProgram) -> None:
        axes = list(_dynamic_axes(program))
        # Sizes that follow from other symbols come last, once those symbols have ranges.
        for name, _, axis, size in sorted(axes, key=lambda a: _linear(_expression(a[3])) is None):
            self._declare(size, name, axis)
        for name, node in zip(input_names(program), graphs.user_inputs(program), strict=True):
            value = node.meta.get("val")
            shape = list(map(self._extent, value.shape)) if torch.is_tensor(value) else None
            self.inputs.append(InputInfo(name, shape))

    def _declare(self, size: torch.SymInt, input_name: str, axis: int) -> None:
        symbol, scale, offset = _linear(_expression(size)) or (_expression(size), 1, 0)
        if symbol in self._names:
            return
        declared = self._declared_name(symbol)
        limits = self._range_of(symbol, self._traced | self._ranges)
        lower, upper = max(limits.lower, 0), limits.upper
        if lower == 2 and not declared and (upper == int_oo or self._sources(symbol)):
            lower = 1  # Tracing assumes 2 where the user said nothing, and PyTorch then accepts 1.
        if upper == int_oo:
            upper = (size.node.hint - offset) // scale
            warnings.warn(
                f"Axis {axis} of input {input_name!r} is dynamic but has no maximum, so the "
                f"example's size, {size.node.hint}, is its limit. To allow more, declare it as "
                f"torch.export.Dim({declared or 'size'!r}, max=...).",
                stacklevel=2,
            )
        name = declared or str(symbol)
        self._names[symbol] = name
        self.symbols[name] = Range(int(lower), int(upper))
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
        expression = _expression(size)
        if expression.is_number:
            return int(expression)
        symbol, scale, offset = _linear(expression) or (expression, 1, 0)
        return Extent(self._names[symbol], scale, offset)


def is_static(tensor: torch.Tensor) -> bool:
    return all(_expression(size).is_number for size in tensor.shape)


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


def guards_of(program: ExportedProgram) -> list[sympy.Expr]:
    """What tracing assumed about the inputs' sizes, as when the model branches on one."""
    mode = graphs.fake_mode_of(program.graph)
    if mode.shape_env is None:
        return []
    if program._guards_code and not mode.shape_env.guards:
        # A .pt2 keeps its guards only as code. Running that on symbolic inputs restores them.
        with mode:
            check = getattr(program.module(), "_guards_fn", lambda *inputs: None)
            check(*[node.meta["val"] for node in graphs.user_inputs(program)])
    return [guard.expr for guard in mode.shape_env.guards]


def assert_guards(program: ExportedProgram, guards: list[sympy.Expr]) -> None:
    """Turn guards into assertions, so that a size the trace is wrong for is an error."""
    shape_env = graphs.fake_mode_of(program.graph).shape_env
    if shape_env is None or program.graph_module.meta.get("guards_asserted"):
        return
    program.graph_module.meta["guards_asserted"] = True
    start = next(node for node in program.graph.nodes if node.op != "placeholder")
    tracer = _SizeTracer(start)
    symbols: dict[sympy.Symbol, Proxy] = {}
    labels: dict[sympy.Symbol, sympy.Symbol] = {}
    composite = []
    for name, node, axis, size in _dynamic_axes(program):
        actual: Any = Proxy(insert_call(start, aten.sym_size.int, node, axis), tracer)
        label = sympy.Symbol(f"{name}.shape[{axis}]")
        if linear := _linear(_expression(size)):
            symbol, scale, offset = linear
            plain = (scale, offset) == (1, 0)
            symbols.setdefault(symbol, actual if plain else (actual - offset) // scale)
            labels.setdefault(symbol, (label - offset) / scale)
        else:
            symbols[label] = actual
            composite.append(sympy.Eq(label, _expression(size)))
    for guard in dict.fromkeys([*map(shape_env.replace, guards), *composite]):
        if guard.free_symbols <= set(symbols) and (
            guard in composite or shape_env._maybe_evaluate_static(guard, axioms=()) is None
        ):
            condition = sympy_interp(PythonReferenceAnalysis, symbols, guard)
            message = f"The model was exported for sizes where {guard.xreplace(labels)}"
            with program.graph.inserting_before(start):
                program.graph.call_function(aten._assert_scalar.default, (condition.node, message))


class _SizeTracer(GraphAppendingTracer):
    """Records arithmetic on proxies ahead of one node."""

    def __init__(self, before: Node) -> None:
        super().__init__(before.graph)
        self._before = before

    def create_node(self, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> Node:  # type: ignore[override]
        return insert_call(self._before, target, *args)


def _dynamic_axes(program: ExportedProgram) -> Iterator[tuple[str, Node, int, torch.SymInt]]:
    for name, node in zip(input_names(program), graphs.user_inputs(program), strict=True):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and not _expression(value).is_number:
            raise UnsupportedError(
                f"Input {name!r} is a dynamic Python int, and a .pte fixes every input that is "
                "not a tensor. Pass it as a tensor, and read it with .item()."
            )
        for axis, size in enumerate(getattr(value, "shape", ())):
            if not _expression(size).is_number:
                yield name, node, axis, size


def _is_unchecked(node: Node) -> bool:
    """Whether a number comes from data, or from an input size that no one symbol determines."""
    if node.target is aten._local_scalar_dense.default:
        return True
    if torch.is_tensor(value := value_of(node)):
        sizes = map(_expression, value.shape if node.op == "placeholder" else ())
        return has_free_unbacked_symbols(value) or not all(s.is_number or _linear(s) for s in sizes)
    return any(map(_is_unchecked, node.all_input_nodes))


def _expression(value: Any) -> Any:
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


def _linear(expression: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """The parts of `scale * symbol + offset`, if the expression has that form."""
    offset, term = expression.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if symbol.is_symbol and scale > 0 else None
