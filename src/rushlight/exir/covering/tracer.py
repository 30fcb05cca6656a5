"""Traces one module at any of its declared sizes, and notes what each trace assumes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

from rushlight.errors import Error, ExportError
from rushlight.exir import edge, graphs, patches, places, tracing
from rushlight.exir.covering.trace import Trace, translated
from rushlight.exir.examples import AxisSizes, Example
from rushlight.exir.modules.state_finder import StateFinder
from rushlight.exir.patches.symbolic_builtins import Shadow
from rushlight.exir.ranges.declaration import LARGEST
from rushlight.exir.ranges.dims import Dims
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.recording import Guard, Recording
from rushlight.exir.size_graphs import dynamic_sizes


class Tracer:
    def __init__(self, finder: StateFinder, example: Example, dynamic_shapes: Any) -> None:
        self.finder, self.module, self.example = finder, finder.eager, example
        with tracing.failures_as_export_errors(
            "The inputs and dynamic_shapes do not fit the model"
        ):
            self.dims = Dims(self.module.module, example, dynamic_shapes)
        self.declaration = self.dims.declaration
        self.shadowed: list[Shadow] = []
        """Where `int`, `len` and the like keep sizes symbolic."""
        self.plain_bools = False
        """Whether the model gets True or False when it compares sizes."""
        self.obstacle = ""
        """The line that could be traced only with all sizes fixed."""

    def first(self) -> Attempt:
        """The trace that the others are alternatives to. It completes the declaration."""
        attempt = Attempt(self, self.dims.general_sizes(), is_first=True)
        try:
            program = attempt.program
        except Error:
            if attempt.sizes == self.dims.example_sizes:
                raise
            attempt = Attempt(self, self.dims.example_sizes, is_first=True)
            program = attempt.program
        self.declaration.input_names = graphs.input_names(program)
        traced = InputSizes.of_program(program, self.declaration.extents)
        self.dims.complete(
            traced, lambda axis: self._takes({**attempt.sizes, axis: attempt.sizes[axis] + 1})
        )
        attempt.sizes = {axis: attempt.sizes[axis] for axis in self.declaration.extents}
        return attempt

    def _takes(self, sizes: AxisSizes) -> bool:
        """Eager code may pass over an input, such as a mask of ones, that its trace would use."""
        with suppress(Error), patches.applied("refusal_log"):
            return not self.failure_at(sizes) and bool(Attempt(self, sizes).program)
        return False

    def failure_at(self, sizes: AxisSizes) -> Exception | None:
        """What the module itself raises on inputs of those sizes."""
        failures = []
        for example in self.example.attempts_at(sizes):
            try:
                with self.module.running() as run:
                    run(example)
                return None
            except Exception as error:
                failures.append(error)
        return failures[0]

    @staticmethod
    def has_hidden_axes(program: ExportedProgram) -> bool:
        """Whether an input was marked as dynamic on the tensor itself, as for torch.compile."""
        return any(dynamic_sizes(node.meta.get("val")) for node in graphs.user_inputs(program))


class Attempt:
    """A trace at some sizes. Each stage is made when it is first needed."""

    def __init__(
        self, tracer: Tracer, sizes: AxisSizes, is_first: bool = False, is_fixed: bool = False
    ) -> None:
        self._tracer, self.sizes = tracer, sizes
        self._is_first, self._is_fixed = is_first, is_fixed
        self._example = tracer.example.resized(sizes)
        self._recording, self._inputs = Recording(), list[Any]()
        self._recordings: dict[ExportedProgram, Recording] = {}
        self._program: ExportedProgram | None = None

    @property
    def program(self) -> ExportedProgram:
        if self._program is None:
            with self._naming_sizes():
                self._program = self._tracer.finder.capture(
                    self._example, self._capture, self._is_first
                )
            self._recording = self._recordings[self._program]
        return self._program

    def captured(self) -> Trace:
        return self._trace(None)

    def decomposed(self) -> Trace:
        program = self.program
        with self._naming_sizes(), self._recording.decomposing():
            decomposed = edge.to_edge_program(program)
        return self._trace(decomposed)

    def causes_of_failure(self) -> list[list[Guard]]:
        """The guards that steered the trace, with the last one; and to be safe, all of them."""
        if not self._inputs:
            return [[]]
        sizes, guards = InputSizes(self._inputs, self.sizes), self._recording.guards.values()
        last = self._recording.last
        leading = [guard for guard in guards if guard.steers or guard.condition == last]
        return [translated(leading, sizes), translated(guards, sizes)]

    def _trace(self, decomposed: ExportedProgram | None) -> Trace:
        program = self.program
        return Trace(
            program, decomposed, self._example, self.sizes, self._recording.guards.values()
        )

    def _capture(self) -> ExportedProgram:
        """If the model made a size a plain number, try again with builtins that do not."""
        shadowed = self._tracer.shadowed
        program = self._capture_somehow()
        while new := [each for each in self._recording.shadows if each not in shadowed]:
            before = self._recording, self._inputs
            try:
                program = self._capture_with([*shadowed, *new])
            except Error:
                self._recording, self._inputs = before
                break
            shadowed += new
        self._recordings[program] = self._recording
        return program

    def _capture_somehow(self) -> ExportedProgram:
        """Code that cannot take a symbol gets plain bools, and failing that, fixed sizes."""
        tracer = self._tracer
        try:
            return self._capture_with(tracer.shadowed)
        except ExportError as error:
            cause = error.__cause__
            if not isinstance(cause, TypeError | AttributeError) or "Sym" not in str(cause):
                raise
        if "SymBool" in str(cause) and not tracer.plain_bools:  # as in `is_causal=length > 1`
            tracer.plain_bools = True
            return self._capture_somehow()
        self._recording = Recording()
        tracer.obstacle = places.line_of_error(cause)
        return tracing.capture(tracer.module.module, *self._example.arguments())

    def _capture_with(self, shadows: list[Shadow]) -> ExportedProgram:
        tracer, self._recording = self._tracer, Recording()
        args, kwargs = self._example.tree.unflatten(self._example.leaves)
        if self._is_fixed or (dynamic_shapes := tracer.dims.for_tracing(self.sizes)) is None:
            return tracing.capture(tracer.module.module, args, kwargs)
        with (
            patches.applied("solving_guards", declared_ranges=self._with_declared_ranges),
            self._recording.listening(tracer.plain_bools),
            patches.applied("size_methods", builtins=shadows),
        ):
            return tracing.capture(tracer.module.module, args, kwargs, dynamic_shapes)

    @contextmanager
    def _naming_sizes(self) -> Iterator[None]:
        """PyTorch's messages call a size by its symbol, such as `s77`."""
        try:
            yield
        except ExportError as error:
            sizes = InputSizes(self._inputs, self.sizes).traced if self._inputs else {}
            label = self._tracer.declaration.label
            names = {str(n.node._expr): label(a) for a, n in sizes.items() if hasattr(n, "node")}
            message = re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(error))
            raise ExportError(message) from error.__cause__

    def _with_declared_ranges(self, make_fake_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Tell the trace what is declared."""
        result, declaration = make_fake_inputs(*args, **kwargs), self._tracer.declaration
        self._inputs, first = pytree.tree_leaves(result[1:3]), dict[Any, Any]()
        for axis in self.sizes:
            if hasattr(size := axis.size_in(self._inputs), "node"):
                ranges, limits = size.node.shape_env.var_to_range, declaration.range_of(axis)
                known = ranges[size.node._expr]
                least = max(limits.minimum, known.lower)
                # A range of one value would fix the size.
                greatest = max(limits.maximum, least + 1)
                upper = known.upper if limits.maximum == LARGEST else greatest
                ranges[size.node._expr] = ValueRanges(least, upper)
                torch._check(size == first.setdefault(declaration.extents[axis], size))
        return result
