"""What `rushlight.export` is given, as traced programs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.errors import ExportError
from rushlight.exir import randomness, tracing
from rushlight.exir.covering.search import cover
from rushlight.exir.covering.tracer import Tracer
from rushlight.exir.examples import Example
from rushlight.exir.methods import by_method
from rushlight.exir.modules.eager import EagerModule
from rushlight.exir.modules.state_finder import MoreState, StateFinder
from rushlight.exir.ranges.coverage import first_traces
from rushlight.turns import in_turn


@dataclass
class Captured:
    programs: dict[str, ExportedProgram]
    """By method name. A method's alternative traces follow it, under names of their own."""
    edge: dict[str, ExportedProgram] = field(default_factory=dict)
    """The programs decomposed, if that is already done."""
    module: EagerModule | None = None
    example: Example | None = None

    @property
    def methods(self) -> dict[str, ExportedProgram]:
        """The first trace of each method."""
        return first_traces(self.programs)


@in_turn
def capture(
    model: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Captured:
    if isinstance(model, Captured):
        return model
    if isinstance(model, torch.nn.Module):
        if args is None and kwargs is None:
            raise ExportError("A module needs example inputs: rushlight.export(model, (x,)).")
        progress("Tracing")
        inputs = tracing.example_inputs(model, () if args is None else args, kwargs)
        return _of_module(EagerModule(model), Example.of_call(*inputs), dynamic_shapes, progress)
    if not isinstance(model, ExportedProgram | dict):
        raise ExportError(
            "Only a module, an ExportedProgram or a dict of ExportedPrograms can be exported, "
            f"not a {type(model).__name__}."
        )
    if any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise ExportError("An ExportedProgram has its inputs and shapes already. Leave them out.")
    methods = by_method(model)
    for program in methods.values():
        randomness.refuse_training_mode(randomness.training_nodes(program))
    return Captured(methods)


def _of_module(
    module: EagerModule, example: Example, dynamic_shapes: Any, progress: Callable[[str], None]
) -> Captured:
    captured, finder, traces = Captured({}, {}, module, example), StateFinder(module), None
    while traces is None:
        with suppress(MoreState):
            traces = cover(Tracer(finder, example, dynamic_shapes), "forward", progress)
    for number, traced in enumerate(traces):
        name = f"forward, trace {number + 1}" if number else "forward"
        captured.programs[name] = traced.program
        if traced.edge:
            captured.edge[name] = traced.edge
    return captured
