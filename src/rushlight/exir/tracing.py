"""PyTorch's traces: capturing a module, decomposing it to Core ATen, and differentiating it."""

import inspect
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.experimental import _export_forward_backward
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from rushlight.errors import Error, ExportError
from rushlight.exir import assertions, graphs, patches, places
from rushlight.exir.decompositions import decomposition_table
from rushlight.exir.modules.snapshot import left_as_it_was
from rushlight.exir.patches import packing, recurrent
from rushlight.turns import in_turn

_NEEDS_DATA = (
    "what happens there depends on the values in a tensor, which tracing does not know. Branch "
    "with torch.cond or torch.where, or state what always holds with torch._check."
)


@contextmanager
def failures_as_export_errors(heading: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        line = places.line_of_error(error)
        where = f"{heading}, at {line}" if line else heading
        cause = _NEEDS_DATA if _needs_data(error) else f"{type(error).__name__}: {error}"
        cause = cause.partition("\n\nWhile executing")[0]  # The rest is a node of PyTorch's graph.
        raise ExportError(f"{where}: {cause}") from error


def _needs_data(error: BaseException | None) -> bool:
    if error is None:
        return False
    return isinstance(error, GuardOnDataDependentSymNode) or _needs_data(error.__cause__)


@in_turn
def capture(
    module: torch.nn.Module,
    args: Any,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """One trace, as by `torch.export.export`."""
    args, kwargs = example_inputs(module, args, kwargs)
    with (
        failures_as_export_errors(f"torch.export could not capture {type(module).__name__}"),
        left_as_it_was(module),
        _unmarked_afterwards((args, kwargs)),
        patches.applied("other_threads", "printed_graph", "advice", data_assignments=module),
        _corrected(),
        assertions.recording_messages() as messages,
    ):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    program.graph_module.meta[assertions.MESSAGES] = messages
    return program


@contextmanager
def _unmarked_afterwards(inputs: Any) -> Iterator[None]:
    """PyTorch marks an example's dynamic axes on the tensor, and a failed trace leaves them."""
    tensors = [each for each in pytree.tree_leaves(inputs) if isinstance(each, torch.Tensor)]
    before = [set(vars(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, names in zip(tensors, before, strict=True):
            for name in vars(tensor).keys() - names:
                delattr(tensor, name)


def example_inputs(
    module: torch.nn.Module, args: Any, kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, tuple | list):
        raise ExportError(
            f"The example inputs must be a tuple, such as (x,), not {type(args).__name__}."
        )
    try:
        inspect.signature(module.forward)
    except NameError as error:
        raise ExportError(
            f"PyTorch evaluates the annotations of {type(module).__name__}.forward, but {error}. "
            "Start its file with `from __future__ import annotations`, or import that name."
        ) from error
    with failures_as_export_errors(f"The example inputs do not suit {type(module).__name__}"):
        return _unshared((tuple(args), _in_declared_order(module, kwargs or {})))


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


@contextmanager
def _corrected(preserved: Collection[OpOverload] = ()) -> Iterator[None]:
    try:
        with patches.applied(*patches.LAYERS_AND_SIZES, scans=preserved):
            yield
    finally:
        packing.BATCHES.clear()


@contextmanager
def _retracing(program: ExportedProgram, heading: str) -> Iterator[None]:
    # `torch.export.load` records the ranges of derived sizes too, on which a new trace fails.
    shapes = graphs.fake_mode_of(program.graph).shape_env
    ranges = shapes.var_to_range if shapes else {}
    derived = {size: ranges.pop(size) for size in list(ranges) if not size.is_symbol}
    try:
        with (
            failures_as_export_errors(heading),
            patches.applied("other_threads", "copies", "input_checks"),
            warnings.catch_warnings(),
        ):
            # PyTorch warns about its own use of a deprecated class, which users cannot act on.
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        ranges.update(derived)


@patches.applied("operator_list")
def decompose(program: ExportedProgram, preserved: Collection[OpOverload]) -> ExportedProgram:
    table = decomposition_table()
    table.update(recurrent.DECOMPOSITIONS)
    for operator in preserved:
        table.pop(operator, None)
    with _retracing(program, "PyTorch could not decompose the program"), _corrected(preserved):
        return program.run_decompositions(table)


@patches.applied("operator_list")
def functionalise(program: ExportedProgram) -> ExportedProgram:
    """Remove changes in place, and decompose nothing."""
    with _retracing(program, "PyTorch could not trace the program"), _corrected():
        return program.run_decompositions({})


def add_backward_pass(program: ExportedProgram) -> ExportedProgram:
    with _retracing(program, "PyTorch could not trace the gradients"):
        return _export_forward_backward(program)
