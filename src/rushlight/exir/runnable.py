"""The whole way from exported programs to a file that is known to load."""

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram

from rushlight.compiler import check_program
from rushlight.errors import UnsupportedError
from rushlight.exir.backend import Partitioner
from rushlight.exir.config import EdgeCompileConfig, ExecutorchBackendConfig
from rushlight.exir.delegates import named_data_of
from rushlight.exir.edge_program import to_edge_transform_and_lower
from rushlight.exir.emit.program import Emission
from rushlight.exir.executorch_program import ExecutorchProgramManager
from rushlight.exir.methods import Programs


def to_runnable(programs: Programs) -> ExecutorchProgramManager:
    program = emitted(lowered(programs))
    check_program(program.without_weights())
    return program


def lowered(
    programs: Programs, partitioners: Sequence[Partitioner] = ()
) -> dict[str, ExportedProgram]:
    # What the compiler can run decides here, not what PyTorch tags as Core ATen.
    unchecked = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(programs, None, partitioners, None, unchecked)._programs


def emitted(
    edge_programs: dict[str, ExportedProgram], properties: dict[str, Any] | None = None
) -> ExecutorchProgramManager:
    """If something cannot be written, the error lists what could not be run as well."""
    emission = Emission(edge_programs, {}, ExecutorchBackendConfig(), properties)
    store = named_data_of(edge_programs.values())
    program = ExecutorchProgramManager(edge_programs, named_data=store, emission=emission)
    try:
        emission.refuse_problems()
    except UnsupportedError as unwritable:
        try:
            check_program(program.without_weights())
        except UnsupportedError as unrunnable:
            raise UnsupportedError(f"{unwritable}\n{unrunnable}") from None
        raise
    return program
