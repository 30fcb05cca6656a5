"""The user's `dynamic_shapes`. Named dimensions and hints become one kind of declaration."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export import dynamic_shapes as specs
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError
from rushlight.exir.examples import Axis, AxisSizes, Example
from rushlight.exir.ranges.declaration import LARGEST, Declaration, add_formula, whole
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.size_graphs import expression_of, linear
from rushlight.formats.metadata import Extent, Range


class Dims:
    """The dynamic axes of a module's inputs."""

    def __init__(self, module: torch.nn.Module, example: Example, dynamic_shapes: Any) -> None:
        self._module, self._example = module, example
        self.declaration = Declaration([])
        self._hints: dict[Axis, Any] = {}
        for position, (name, spec) in enumerate(self._by_input(dynamic_shapes)):
            self.declaration.input_names.append(name)
            leaf = example.leaves[position]
            if not torch.is_tensor(leaf):
                self._declare(Axis(position, None), spec)
                continue
            for dim, size in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
                if not -leaf.dim() <= dim < leaf.dim():
                    raise ExportError(f"dynamic_shapes has an axis {dim}, which {name} lacks.")
                self._declare(Axis(position, dim % leaf.dim()), size)
        if objection := self.declaration.objection(self.example_sizes):
            raise ExportError(f"The example does not fit dynamic_shapes: {objection}.")

    @property
    def example_sizes(self) -> dict[Axis, int]:
        return {axis: axis.size_in(self._example.leaves) for axis in self.declaration.extents}

    def general_sizes(self) -> dict[Axis, int]:
        """The example's, but 2 for a 0 or a 1 where the range allows: PyTorch would fix those."""
        declaration, sizes = self.declaration, self.example_sizes
        for symbol, limits in declaration.ranges.items():
            extents = {axis: declaration.extents[axis] for axis in declaration.axes_of(symbol)}
            enough = [-((e.offset - 2) // e.scale) for a, e in extents.items() if a.dim is not None]
            value = max([declaration.value_of(symbol, sizes), *enough])
            if value <= limits.maximum < LARGEST:
                sizes |= {axis: e.scale * value + e.offset for axis, e in extents.items()}
        return sizes

    def for_tracing(self, sizes: AxisSizes) -> Any:
        """`dynamic_shapes` that promise PyTorch nothing, so that it has no reason to refuse."""
        flat: list[Any] = [None] * len(self._example.leaves)
        for axis, size in sizes.items():
            if axis.dim is None:
                flat[axis.input] = Dim.AUTO
            elif size > 1:
                flat[axis.input] = (flat[axis.input] or {}) | {axis.dim: Dim.AUTO}
        if not any(flat):
            return None
        remaining = iter(flat)
        return specs._tree_map_with_path(lambda *_: next(remaining), self._arguments())

    def complete(self, traced: InputSizes, is_free: Callable[[Axis], bool]) -> None:
        """Take from the first trace what the user left open: relations between hints, and maxima.

        `is_free` tells whether the module works with one axis alone changed.
        """
        declaration = self.declaration
        formulas = {}
        for axis, hint in self._hints.items():
            size = expression_of(traced.traced[axis])
            if size.is_number:
                if hint.type == specs._DimHintType.AUTO:
                    del declaration.ranges[declaration.extents.pop(axis).symbol]
            elif (anchor := self._anchor(size, traced)) != axis and not is_free(axis):
                if anchor is None:
                    formulas[axis] = traced.formula(size)
                else:
                    self._tie(axis, anchor, *linear(size)[1:])  # type: ignore[index]
        for axis in formulas:
            del declaration.ranges[declaration.extents.pop(axis).symbol]
        hinted = {str(axis.symbol) for axis in self._hints}
        for symbol in declaration.ranges:
            self._take_maximum(symbol, traced)
            declaration.limit_to_example(symbol, self.example_sizes, named=symbol not in hinted)
        for axis, formula in formulas.items():
            add_formula(declaration, axis, formula)

    def must_vary(self) -> Collection[Axis]:
        """The axes that the user did not allow to be fixed."""
        automatic = {a for a, hint in self._hints.items() if hint.type == specs._DimHintType.AUTO}
        return [axis for axis in self.declaration.extents if axis not in automatic]

    def _arguments(self, wrap: Callable[[int], Any] = lambda number: number) -> dict[str, Any]:
        leaves = [wrap(leaf) if type(leaf) is int else leaf for leaf in self._example.leaves]
        return specs._combine_args(self._module, *self._example.tree.unflatten(leaves))

    def _by_input(self, dynamic_shapes: Any) -> list[tuple[str, Any]]:
        """The name and the specification of each flat input."""
        if isinstance(dynamic_shapes, AdditionalInputs | ShapesCollection):
            args, kwargs = self._example.tree.unflatten(self._example.leaves)
            dynamic_shapes = dynamic_shapes.dynamic_shapes(self._module, args, kwargs)
        arguments: Any = self._arguments(specs._IntWrapper)
        paths = [path for path, _ in pytree.tree_leaves_with_path(arguments)]
        names = [str(path[0].key) + pytree.keystr(path[1:]) for path in paths]  # type: ignore[attr-defined]
        if not dynamic_shapes:
            return [(name, None) for name in names]
        specs._check_dynamic_shapes(arguments, dynamic_shapes)
        if not isinstance(dynamic_shapes, dict):
            arguments = type(dynamic_shapes)(arguments.values())
        flat: list[Any] = []
        specs._tree_map_with_path(lambda _, __, spec: flat.append(spec), arguments, dynamic_shapes)
        return list(zip(names, flat, strict=True))

    def _declare(self, axis: Axis, spec: Any) -> None:
        declaration, size = self.declaration, axis.size_in(self._example.leaves)
        if isinstance(spec, specs._DimHint) and spec.type != specs._DimHintType.STATIC:
            name = str(axis.symbol)
            least = (0 if axis.dim is None else min(size, 1)) if spec.min is None else spec.min
            declaration.extents[axis], self._hints[axis] = Extent(name), spec
            declaration.ranges[name] = Range(least, LARGEST if spec.max is None else spec.max)
            if spec.min is None:
                declaration.no_minimum.add(name)
        elif isinstance(spec, specs._DerivedDim):
            offset = int(spec.fn(0))
            self._name(axis, spec.root, int(spec.fn(1)) - offset, offset)
        elif isinstance(spec, Dim) and not isinstance(spec, specs._StaticDim):
            self._name(axis, spec, 1, 0)
        elif isinstance(fixed := getattr(spec, "value", spec), int) and fixed != size:
            label = declaration.label(axis)
            raise ExportError(
                f"dynamic_shapes fixes {label} at {fixed}, but the example has {size}."
            )

    def _name(self, axis: Axis, dim: Dim, scale: int, offset: int) -> None:
        self.declaration.extents[axis] = Extent(dim.__name__, scale, offset)
        self.declaration.ranges[dim.__name__] = Range(whole(dim.min), whole(dim.max))

    def _anchor(self, size: Any, traced: InputSizes) -> Axis | None:
        """The axis that a size is a multiple of, plus an offset. A named one is preferred."""
        line = linear(size)
        same = [a for a, other in traced.traced.items() if line and expression_of(other) == line[0]]
        return min(same, key=lambda axis: axis in self._hints, default=None)

    def _tie(self, axis: Axis, anchor: Axis, scale: int, offset: int) -> None:
        declaration = self.declaration
        name, base = declaration.extents[axis].symbol, declaration.extents[anchor]
        extent = Extent(base.symbol, scale * base.scale, scale * base.offset + offset)
        own, shared = declaration.ranges.pop(name), declaration.ranges[base.symbol]
        least = -((extent.offset - own.minimum) // extent.scale)
        greatest = (
            LARGEST if own.maximum == LARGEST else (own.maximum - extent.offset) // extent.scale
        )
        declaration.extents[axis] = extent
        declaration.ranges[base.symbol] = Range(
            max(shared.minimum, least), min(shared.maximum, greatest)
        )

    def _take_maximum(self, symbol: str, traced: InputSizes) -> None:
        """Where the user gave none, the model may have its own, as a table of positions does."""
        declaration = self.declaration
        limits, axis = declaration.ranges[symbol], declaration.axes_of(symbol)[0]
        size = traced.traced[axis]
        if limits.maximum == LARGEST and axis.dim is not None and hasattr(size, "node"):
            greatest = whole(size.node.shape_env.bound_sympy(size.node.expr).upper)
            value = declaration.value_of(symbol, {axis: greatest})
            declaration.ranges[symbol] = Range(limits.minimum, value)
