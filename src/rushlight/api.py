"""The short interface. PyTorch and the compiler are imported only when they are needed."""

from __future__ import annotations

from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rushlight.errors import ExportError, UnsupportedError

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module
    from torchao.quantization.pt2e.quantizer import Quantizer

    from rushlight.exir import ExecutorchProgramManager
    from rushlight.exir.backend import Partitioner


def require_torch() -> None:
    if find_spec("torch") is None:
        raise ExportError('Exporting needs PyTorch. Install it: pip install "rushlight[export]"')


def export(
    model: Module | ExportedProgram | dict[str, ExportedProgram],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    quantize: str | Quantizer | None = None,
    calibration: Any = None,
    keep_float: Collection[str] = (),
    backend: str | Partitioner | None = None,
    properties: dict[str, Any] | None = None,
    progress: Callable[[str], None] | None = None,
) -> ExecutorchProgramManager:
    """Turn a model into a program to `save`.

    `model` is a module, with example inputs as for `torch.export.export`, or an exported program,
    or a dict of those by method name. `backend` takes the parts that it supports. `properties` is
    JSON to store in the file, and `progress` is called with each stage's name as it starts.

    `quantize` is "int8", "int8-dynamic", "int4" or a PT2E quantizer. `calibration` yields typical
    inputs, which "int8" needs; with several methods it is a dict of those by name. `keep_float`
    names modules to leave alone. The program's `quantization` reports what stayed in float.
    """
    require_torch()
    import torch

    from rushlight.exir import tracing
    from rushlight.exir.backend import Partitioner
    from rushlight.exir.emit.program import by_method
    from rushlight.exir.runnable import to_runnable

    if backend == "xnnpack":
        from rushlight.backends.xnnpack import XnnpackPartitioner

        backend = XnnpackPartitioner()
    if backend is not None and not isinstance(backend, Partitioner):
        raise UnsupportedError(
            f'backend must be "xnnpack" or an instance of a Partitioner, not {backend!r}.'
        )
    report = progress or (lambda stage: None)
    if isinstance(model, torch.nn.Module):
        if args is None and kwargs is None:
            raise ExportError("A module needs example inputs: rushlight.export(model, (x,)).")
        report("Tracing")
        model = tracing.capture(model, () if args is None else args, kwargs, dynamic_shapes)
    elif not isinstance(model, torch.export.ExportedProgram | dict):
        raise ExportError(
            "Only a module, an ExportedProgram or a dict of ExportedPrograms can be exported, "
            f"not a {type(model).__name__}."
        )
    elif any(given is not None for given in (args, kwargs, dynamic_shapes)):
        raise ExportError("An ExportedProgram has its inputs and shapes already. Leave them out.")
    methods = by_method(model)
    for program in methods.values():
        tracing.refuse_training_mode(program)
    outcome = None
    if quantize is not None:
        from rushlight import quantization

        methods, outcome = quantization.quantize(
            methods, quantize, calibration, keep_float, backend is not None, report
        )
    elif calibration is not None or keep_float:
        raise ExportError('calibration and keep_float need quantize, such as quantize="int8".')
    finished = to_runnable(methods, [backend] if backend else [], properties, report)
    finished.quantization = outcome
    return finished
