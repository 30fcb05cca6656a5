"""The whole way from exported programs to a file that is known to run."""

from collections.abc import Callable, Sequence
from typing import Any

from rushlight.compiler import check_program
from rushlight.errors import UnsupportedError
from rushlight.exir.backend import Partitioner
from rushlight.exir.backend.lowered import named_data_of
from rushlight.exir.config import EdgeCompileConfig, ExecutorchBackendConfig
from rushlight.exir.edge_program import to_edge_transform_and_lower
from rushlight.exir.emit.program import Emission
from rushlight.exir.executorch_program import ExecutorchProgramManager
from rushlight.exir.methods import Programs


def to_runnable(
    programs: Programs,
    partitioners: Sequence[Partitioner] = (),
    properties: dict[str, Any] | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> ExecutorchProgramManager:
    """Lower and emit, and refuse at once all that cannot be written or cannot be run."""
    progress("Decomposing")
    # What the compiler can run decides here, not what PyTorch tags as Core ATen.
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge_transform_and_lower(programs, None, partitioners, None, unchecked)
    methods = {name: edge.exported_program(name) for name in sorted(edge.methods)}

    progress("Emitting")
    emission = Emission(methods, {}, ExecutorchBackendConfig(), properties)
    store = named_data_of(methods.values())
    program = ExecutorchProgramManager(methods, named_data=store, emission=emission)

    progress("Checking")
    refusals = []
    for check in (emission.refuse_problems, lambda: check_program(program.without_weights())):
        try:
            check()
        except UnsupportedError as error:
            refusals.append(str(error))
    if refusals:
        raise UnsupportedError("\n".join(refusals))
    return program
