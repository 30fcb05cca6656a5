"""A method's inputs as declared, and the jumps to whichever of its traces suits their sizes."""

from collections.abc import Sequence
from typing import Any, Protocol

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from rushlight.errors import UnsupportedError
from rushlight.exir import graphs, shapes
from rushlight.exir.emit import control
from rushlight.exir.emit.plan import PlanBuilder, Slot
from rushlight.exir.examples import Axis, Example
from rushlight.exir.ranges.coverage import Coverage, coverage_of
from rushlight.exir.size_graphs import SizeReader, expression_of
from rushlight.formats.metadata import InputInfo

_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool


class Emitter(control.Emitter, Protocol):
    def trace(
        self,
        program: ExportedProgram,
        sizes: shapes.Sizes,
        operands: list[Slot],
        inputs: list[Slot],
    ) -> list[Slot]:
        """Emit one trace here, and give its results. It reads `operands`, and changes `inputs`."""

    def check(self, condition: Any, message: str) -> None: ...


class Alternatives:
    def __init__(self, emitter: Emitter, traces: Sequence[ExportedProgram]) -> None:
        self._emitter, self._plan, self._traces = emitter, emitter.builder, traces
        self._coverages = list(map(coverage_of, traces))
        self._declaration = self._coverages[0].declaration
        self._examples = graphs.traced_inputs(traces[0])
        self.sizes = list(map(shapes.Sizes, traces, self._coverages, strict=True))
        self.symbols = self._declaration.ranges
        self.inputs = list(map(self._info, range(len(self._examples))))

    def _info(self, position: int) -> InputInfo:
        name, example = self._declaration.input_names[position], self._examples[position]
        extents = self._declaration.extents
        if not torch.is_tensor(example):
            return InputInfo(name, None, extents.get(Axis(position, None)))
        sizes = enumerate(example.shape)
        shape = [extents.get(Axis(position, dim)) or int(expression_of(n)) for dim, n in sizes]
        return InputInfo(name, shape)

    def input(self, position: int, planned: bool) -> Slot:
        """With room for all of its declared sizes."""
        example, shape = self._examples[position], self.inputs[position].shape
        if shape is None:
            return self._emitter.allocate(example)
        greatest = [
            size
            if isinstance(size, int)
            else self._declaration.range_of(Axis(position, dim)).maximum
            for dim, size in enumerate(shape)
        ]
        return self._plan.tensor(example.dtype, greatest, greatest == shape, planned)

    def emit(self, inputs: list[Slot]) -> list[Slot]:
        """Emit the traces, each under its condition, and give the method's results."""
        plan, emitter = self._plan, self._emitter
        *earlier, last = zip(self._traces, self.sizes, self._coverages, strict=True)
        merged = _MergedResults(plan, self._traces, self.sizes) if earlier else None
        exits = []
        for program, sizes, coverage in earlier:
            assert merged is not None
            to_next = plan.jump_unless(self._condition(coverage, inputs))
            merged.assign(self._trace(program, sizes, inputs))
            exits.append(plan.jump_unless(False))
            plan.land(to_next)
        program, sizes, coverage = last
        if coverage.condition is not sympy.true:
            emitter.check(self._condition(coverage, inputs), coverage.refusal)
        results = self._trace(program, sizes, inputs)
        if merged is None:
            return results
        merged.assign(results)
        for jump in exits:
            plan.land(jump)
        return merged.variables

    def _trace(
        self, program: ExportedProgram, sizes: shapes.Sizes, inputs: list[Slot]
    ) -> list[Slot]:
        """The trace reads its inputs with the sizes that it fixed, so that a 1 still broadcasts."""
        plan, operands = self._plan, list(inputs)
        traced = graphs.traced_inputs(program)
        for axis in self._declaration.extents:
            if axis.dim is not None and (size := expression_of(axis.size_in(traced))).is_number:
                whole = operands[axis.input]
                bounds = list(plan.tensor_at(whole.index).sizes)
                bounds[axis.dim] = int(size)
                part = operands[axis.input] = plan.tensor(traced[axis.input].dtype, bounds, False)
                numbers = map(plan.literal, (axis.dim, 0, int(size)))
                plan.call("aten::narrow_copy", "out", [whole, *numbers, part, part])
        return self._emitter.trace(program, sizes, operands, inputs)

    def _condition(self, coverage: Coverage, inputs: list[Slot]) -> Any:
        graph = Graph()
        nodes = [graph.placeholder("input") for _ in inputs]
        # Plain examples: these nodes need only the types of their values, and must add no guard.
        for node, example in zip(nodes, Example.of_program(self._traces[0]).leaves, strict=True):
            node.meta["val"] = example
        output = graph.output(())
        reader = SizeReader(output)
        for axis in self._declaration.extents:
            if axis.symbol in coverage.condition.free_symbols:
                reader.read(nodes[axis.input], axis.dim, axis.symbol)
        output.args = ([reader.compute(coverage.condition)],)
        return self._emitter.inline(graph, inputs)[0]


class _MergedResults:
    """A variable for each result, which every trace assigns."""

    def __init__(
        self, plan: PlanBuilder, traces: Sequence[ExportedProgram], sizes: Sequence[shapes.Sizes]
    ) -> None:
        self._plan, self._sizes = plan, sizes
        if any(each.call_spec.out_spec != traces[0].call_spec.out_spec for each in traces):
            raise UnsupportedError("results that are nested differently for different sizes")
        self._moved: set[Slot] = set()
        self._fixed: set[Slot] = set()
        self.variables = list(map(self._variable, zip(*map(_results, traces), strict=True)))

    def assign(self, values: list[Slot]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            if variable in self._moved:
                self._plan.move(variable, value)
            elif variable not in self._fixed:
                self._plan.assign(variable, value)

    def _variable(self, examples: tuple[Any, ...]) -> Slot:
        plan, first = self._plan, examples[0]
        if len(set(map(_kind, examples))) > 1:
            kinds = " or ".join(sorted({_kind(example) for example in examples}))
            raise UnsupportedError(f"a result that is {kinds}, depending on the inputs' sizes")
        if not torch.is_tensor(first):
            if any(hasattr(each, "node") or each != first for each in examples):
                return plan.literal(first.node.pytype(0) if hasattr(first, "node") else first)
            self._fixed.add(constant := plan.literal(first))
            return constant
        # A result of fewer axes, as `squeeze` may give, lines up with the last ones.
        rank = max(example.dim() for example in examples)
        bounds = [
            [1] * (rank - example.dim()) + [sizes.upper_bound(n) or 0 for n in example.shape]
            for example, sizes in zip(examples, self._sizes, strict=True)
        ]
        greatest = list(map(max, zip(*bounds, strict=True)))
        has_one_rank = all(example.dim() == rank for example in examples)
        is_static = all(map(shapes.is_static, examples)) and all(b == greatest for b in bounds)
        variable = plan.tensor(first.dtype, greatest, is_static and has_one_rank)
        if not has_one_rank:
            self._moved.add(variable)
        return variable


def _results(program: ExportedProgram) -> list[Any]:
    pairs = zip(program.graph_signature.output_specs, graphs.results(program.graph), strict=True)
    return [graphs.value_of(value) for spec, value in pairs if spec.target is None]


def _kind(example: Any) -> str:
    if torch.is_tensor(example):
        return f"a {str(example.dtype).removeprefix('torch.')} tensor"
    if isinstance(example, _NUMBERS):
        return (
            f"of type {getattr(getattr(example, 'node', None), 'pytype', type(example)).__name__}"
        )
    return repr(example)
