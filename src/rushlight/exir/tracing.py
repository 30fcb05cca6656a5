"""PyTorch's traces: capturing a module, decomposing it to Core ATen, and differentiating it."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.experimental import _export_forward_backward
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from rushlight.errors import Error, ExportError
from rushlight.exir import assertions, recurrent
from rushlight.exir.corrections import corrected_shapes, retracing
from rushlight.exir.decompositions import decomposition_table
from rushlight.exir.graphs import arguments_of, place
from rushlight.exir.methods import by_method


@contextmanager
def failures_as_export_errors(heading: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ExportError(f"{heading}: {type(error).__name__}: {error}") from error


def methods_of(
    model: Any,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> dict[str, ExportedProgram]:
    """What `rushlight.export` takes, as programs by method name."""
    if isinstance(model, torch.nn.Module):
        if args is None and kwargs is None:
            raise ExportError("A module needs example inputs: rushlight.export(model, (x,)).")
        progress("Tracing")
        model = capture(model, () if args is None else args, kwargs, dynamic_shapes)
    elif not isinstance(model, torch.export.ExportedProgram | dict):
        raise ExportError(
            "Only a module, an ExportedProgram or a dict of ExportedPrograms can be exported, "
            f"not a {type(model).__name__}."
        )
    elif any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise ExportError("An ExportedProgram has its inputs and shapes already. Leave them out.")
    methods = by_method(model)
    for program in methods.values():
        refuse_training_mode(program)
    return methods


def capture(
    module: torch.nn.Module,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    if not isinstance(args, tuple | list):
        raise ExportError(
            f"The example inputs must be a tuple, such as (x,), not {type(args).__name__}."
        )
    with failures_as_export_errors(f"torch.export could not capture {type(module).__name__}"):
        args, kwargs = _unshared((tuple(args), kwargs and _in_declared_order(module, kwargs)))
        with corrected_shapes(), assertions.recording_messages() as messages:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    program.graph_module.meta[assertions.MESSAGES] = messages
    return program


def _unshared(inputs: Any) -> Any:
    """Tracing would take two examples that are one tensor for one input, and ignore the other."""
    seen = set()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        memory = StorageWeakRef(tensor.untyped_storage())
        shared = memory in seen
        seen.add(memory)
        return tensor.detach().clone() if shared else tensor

    return pytree.tree_map_only(torch.Tensor, own, inputs)


def _in_declared_order(module: torch.nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A method takes its keyword inputs by position too, in the order that they are traced in."""
    declared = inspect.signature(module.forward).parameters
    return {name: kwargs[name] for name in declared if name in kwargs} | kwargs


def decompose(program: ExportedProgram, preserved: Collection[OpOverload]) -> ExportedProgram:
    table = decomposition_table()
    table.update(recurrent.DECOMPOSITIONS)
    for operator in preserved:
        table.pop(operator, None)
    with (
        failures_as_export_errors("PyTorch could not decompose the program"),
        retracing(program),
        corrected_shapes(preserved),
    ):
        return program.run_decompositions(table)


def functionalise(program: ExportedProgram) -> ExportedProgram:
    """Remove changes in place, and decompose nothing."""
    heading = "PyTorch could not trace the program"
    with failures_as_export_errors(heading), retracing(program), corrected_shapes():
        return program.run_decompositions({})


def add_backward_pass(program: ExportedProgram) -> ExportedProgram:
    with failures_as_export_errors("PyTorch could not trace the gradients"), retracing(program):
        return _export_forward_backward(program)


def refuse_training_mode(program: ExportedProgram) -> None:
    """Refuse layers that drop values at random or keep learning their statistics."""
    layers = {
        f"{node.target.overloadpacket.__name__} {place(node)}": None
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
        if isinstance(node.target, OpOverload)
        and node.target.namespace == "aten"
        and _is_training(arguments_of(node))
    }
    if layers:
        first, *others = layers
        more = f" and {len(others)} more" if others else ""
        raise ExportError(
            f"The model is in training mode ({first}{more}). Call model.eval() before exporting, "
            "and give functional calls such as F.dropout the argument training=self.training."
        )


def _is_training(arguments: dict[str, Any]) -> bool:
    if arguments.get("dropout_p"):
        return True
    training = any(arguments.get(name) for name in ("train", "training", "use_input_stats"))
    return training and any(arguments.get(name) for name in ("p", "dropout", "running_mean"))
