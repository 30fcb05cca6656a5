"""Tries a trace at sizes that it was not made for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from rushlight.exir import agreement, graphs, patches, places
from rushlight.exir.examples import AxisSizes, Example
from rushlight.exir.interpreter import GraphRun
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.points import evaluate_at

CHEAP = 50_000_000
"""Elements of all tensors in one run, weights included."""
_DECOMPOSITION = "an operator that PyTorch decomposes in another way at that size"
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class _DependsOnData(Exception):
    pass


class Concrete:
    """A trace's values where the inputs have certain sizes."""

    def __init__(self, traced: InputSizes, sizes: AxisSizes) -> None:
        self._traced, self._sizes = traced, sizes
        self._numbers: dict[Any, Any] = {}

    def number(self, value: Any) -> Any:
        if not isinstance(value, _SYMBOLIC):
            return value
        if (expression := value.node._expr) not in self._numbers:
            formula = self._traced.formula(value)
            self._numbers[expression] = (
                None if formula is None else evaluate_at(formula, self._sizes)
            )
        if self._numbers[expression] is None:
            raise _DependsOnData
        return value.node.pytype(self._numbers[expression])

    def outline(self, value: Any) -> Any:
        """A number, or a tensor's type and shape."""
        if isinstance(value, list | tuple):
            return tuple(map(self.outline, value))
        if not torch.is_tensor(value):
            return self.number(value)
        return _Outline(value.dtype, tuple(map(self.number, value.shape)))

    def elements(self, program: ExportedProgram) -> int:
        """A measure of what a run costs."""
        total = 0
        for node in program.graph.nodes:
            try:
                outline = self.outline(node.meta.get("val"))
            except _DependsOnData:
                continue
            total += math.prod(outline.shape) if isinstance(outline, _Outline) else 0
        return total


@dataclass(frozen=True)
class _Outline:
    dtype: torch.dtype
    shape: tuple[int, ...]


class Witnesses:
    def __init__(
        self,
        program: ExportedProgram,
        edge: ExportedProgram | None,
        example: Example,
        traced: InputSizes,
    ) -> None:
        self._program, self._edge, self._example, self._traced = program, edge, example, traced
        self._faults: dict[Any, str | None] = {}
        self._results: dict[Any, Any] = {}

    def fault_at(self, sizes: AxisSizes) -> str | None:
        """Where in the model the trace goes wrong, if it does."""
        if (key := tuple(sizes.items())) not in self._faults:
            self._faults[key] = self._wrong_shape(sizes) or self._wrong_values(sizes)
        return self._faults[key]

    def is_cheap_at(self, sizes: AxisSizes) -> bool:
        return Concrete(self._traced, sizes).elements(self._program) <= CHEAP

    def _wrong_shape(self, sizes: AxisSizes) -> str | None:
        """The first operator that fails, or whose result is not what the trace's formulas say."""
        concrete = Concrete(self._traced, sizes)
        for program, node in self._dynamic_calls:
            try:
                operands = concrete.outline(
                    graphs.value_of([node.args, list(node.kwargs.values())])
                )
                traced = concrete.outline(node.meta["val"])
            except _DependsOnData:
                continue
            actual = self._result(node, operands, concrete)
            # A branch that is not taken may well fail.
            if actual != traced and (actual is not None or node.graph is program.graph):
                return places.line_of_node(node)
        return None

    @cached_property
    def _dynamic_calls(self) -> list[tuple[ExportedProgram, Node]]:
        def varies(node: Node) -> bool:
            values = pytree.tree_leaves(node.meta.get("val"))
            sizes = (size for value in values for size in getattr(value, "shape", [value]))
            return any(isinstance(size, _SYMBOLIC) for size in sizes)

        return [
            (program, node)
            for program in filter(None, (self._program, self._edge))
            for node in graphs.all_nodes(program.graph)
            if isinstance(node.target, OpOverload)
            and any(map(torch.is_tensor, pytree.tree_leaves(node.meta.get("val"))))
            and all("val" in each.meta for each in node.all_input_nodes)
            and any(map(varies, node.all_input_nodes))
        ]

    @cached_property
    def _mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv())

    def _result(self, node: Node, operands: Any, concrete: Concrete) -> Any:
        """The outline of what an operator gives, or None if it fails. Layers repeat, so few run."""

        def blank(value: Any) -> Any:
            if isinstance(value, tuple):
                return list(map(blank, value))
            is_tensor = isinstance(value, _Outline)
            return torch.empty(value.shape, dtype=value.dtype) if is_tensor else value

        if (key := (node.target, operands, *node.kwargs)) not in self._results:
            try:
                with self._mode, torch.no_grad(), patches.applied("refusal_log"):
                    args, values = blank(operands)
                    kwargs = dict(zip(node.kwargs, values, strict=True))
                    self._results[key] = concrete.outline(node.target(*args, **kwargs))  # type: ignore[operator]
            except Exception:
                self._results[key] = None
        return self._results[key]

    def _wrong_values(self, sizes: AxisSizes) -> str | None:
        """A decomposition may treat some sizes apart, as a mean does one of no elements."""
        if self._edge is None or not self.is_cheap_at(sizes):
            return None
        for example in (each.varied(seed=0) for each in self._example.attempts_at(sizes)):
            try:
                expected = GraphRun(self._program)(example)
            except Exception:
                continue  # The shapes are right, so it is the made-up values that are not.
            try:
                actual = GraphRun(self._edge)(example)
            except Exception:
                return _DECOMPOSITION
            departing = agreement.departures(actual, expected)
            is_wrong = departing and agreement.unexplained(self._edge, [example], departing)
            return _DECOMPOSITION if is_wrong else None
        return None
