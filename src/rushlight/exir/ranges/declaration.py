"""The sizes that a method takes, as its file will state them."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from rushlight.errors import ExportWarning
from rushlight.exir import graphs
from rushlight.exir.examples import Axis, AxisSizes
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.size_graphs import dynamic_sizes, expression_of, linear
from rushlight.formats.metadata import Extent, Range

LARGEST = 2**63 - 1


@dataclass
class Declaration:
    """Each dynamic axis is a multiple of a named symbol, plus an offset."""

    input_names: list[str]
    extents: dict[Axis, Extent] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)
    formulas: dict[str, sympy.Expr] = field(default_factory=dict)
    """For a symbol that several other axes determine, as by their sum."""
    no_minimum: set[str] = field(default_factory=set)
    """The symbols whose least value the user left to us."""

    def label(self, axis: Axis) -> str:
        name = self.input_names[axis.input]
        return name if axis.dim is None else f"{name}.shape[{axis.dim}]"

    @property
    def labels(self) -> dict[sympy.Symbol, str]:
        return {axis.symbol: self.label(axis) for axis in self.extents}

    def free_ranges(self) -> dict[str, Range]:
        """Those of the symbols that no formula determines."""
        return {s: limits for s, limits in self.ranges.items() if s not in self.formulas}

    def range_of(self, axis: Axis) -> Range:
        extent = self.extents[axis]
        limits = self.ranges[extent.symbol]
        least, greatest = (
            extent.scale * n + extent.offset for n in (limits.minimum, limits.maximum)
        )
        return Range(least, min(greatest, LARGEST))

    def bounds(self, formula: sympy.Basic) -> ValueRanges:
        ranges = {axis.symbol: self.range_of(axis) for axis in self.extents}
        known = {s: ValueRanges(r.minimum, r.maximum) for s, r in ranges.items()}
        return bound_sympy(formula, {s: known[s] for s in formula.free_symbols})

    def axes_of(self, symbol: str) -> list[Axis]:
        return [axis for axis, extent in self.extents.items() if extent.symbol == symbol]

    def value_of(self, symbol: str, sizes: AxisSizes) -> int:
        axis = self.axes_of(symbol)[0]
        return (sizes[axis] - self.extents[axis].offset) // self.extents[axis].scale

    def objection(self, sizes: AxisSizes) -> str | None:
        """Why the declaration does not allow those sizes."""
        for axis, extent in self.extents.items():
            given, limits = f"{self.label(axis)} is {sizes[axis]}", self.range_of(axis)
            if sizes[axis] < limits.minimum:
                return f"{given}, but its minimum is {limits.minimum}"
            if sizes[axis] > limits.maximum:
                return f"{given}, but its maximum is {limits.maximum}"
            value = self.value_of(extent.symbol, sizes)
            if sizes[axis] != (due := extent.scale * value + extent.offset):
                return f"{given}, but must be {due} to agree with its dimension"
        return None

    def limit_to_example(self, symbol: str, sizes: AxisSizes, named: bool) -> None:
        """Memory is planned for the maximum, so a symbol that sizes an input must have one."""
        axes = [axis for axis in self.axes_of(symbol) if axis.dim is not None]
        if axes and self.ranges[symbol].maximum >= 2**31:
            self.ranges[symbol] = Range(self.ranges[symbol].minimum, self.value_of(symbol, sizes))
            warnings.warn(
                f"Axis {axes[0].dim} of input {self.input_names[axes[0].input]!r} is dynamic but "
                f"has no maximum, so the example's size, {sizes[axes[0]]}, is its limit. To allow "
                f"more, declare it as torch.export.Dim({symbol if named else 'size'!r}, max=...).",
                ExportWarning,
                stacklevel=2,
            )


def whole(limit: Any) -> int:
    """A limit that may be infinite, as an integer that a file can hold."""
    return int(max(-LARGEST, min(limit, LARGEST)))


def declared_by(program: ExportedProgram) -> Declaration:
    """For a program that the user traced, whose ranges are what that tracing left of them."""
    declaration = Declaration(graphs.input_names(program))
    traced: dict[Axis, Any] = {
        Axis(position, dim): size
        for position, node in enumerate(graphs.user_inputs(program))
        for dim, size in dynamic_sizes(node.meta.get("val"))
    }
    if not traced:
        return declaration
    shape_env = next(iter(traced.values())).node.shape_env
    known = {**shape_env.var_to_range, **program.range_constraints}
    example = {axis: size.node.hint for axis, size in traced.items()}
    names: dict[sympy.Expr, str] = {}
    # A number that also sizes a tensor needs a maximum, so tensors come first.
    for axis in sorted(traced, key=lambda each: each.dim is None):
        size = expression_of(traced[axis])
        if not (line := linear(size)):
            continue
        symbol, scale, offset = line
        is_new, given = symbol not in names, _users_name(shape_env, symbol)
        name = names.setdefault(symbol, given or str(symbol))
        declaration.extents[axis] = Extent(name, scale, offset)
        if not is_new:
            continue
        least, greatest = whole(known[symbol].lower), whole(known[symbol].upper)
        if size in known and axis.dim is not None:
            # The range of a derived size has the minimum as declared. Its symbol's starts at 2.
            least = max(-((offset - whole(known[size].lower)) // scale), 0)
        # A program that was loaded from a .pt2 no longer knows which axes had names.
        is_unnamed = not given and (greatest == LARGEST or symbol in shape_env.var_to_sources)
        if least == 2 and axis.dim is not None and is_unnamed:
            least = 1  # Tracing assumes 2 where the user said nothing, and PyTorch then accepts 1.
            declaration.no_minimum.add(name)
        declaration.ranges[name] = Range(least, greatest)
        declaration.limit_to_example(name, example, named=bool(given))
    sizes = InputSizes.of_program(program, traced)
    for axis in traced.keys() - declaration.extents.keys():
        add_formula(declaration, axis, sizes.formula(traced[axis]))
    return declaration


def add_formula(declaration: Declaration, axis: Axis, formula: sympy.Expr) -> None:
    name, bounds = str(axis.symbol), declaration.bounds(formula)
    least = whole(bounds.lower) if axis.dim is None else max(whole(bounds.lower), 0)
    declaration.extents[axis], declaration.formulas[name] = Extent(name), formula
    declaration.ranges[name] = Range(least, whole(bounds.upper))


def _users_name(shape_env: Any, symbol: sympy.Symbol) -> str | None:
    """The name of the user's `Dim`."""
    for source in shape_env.var_to_sources.get(symbol, []):
        name = shape_env.source_name_to_debug_name.get(source.name, source.name)
        if name.isidentifier():
            return name
    return None
