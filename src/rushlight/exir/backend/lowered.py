"""A piece of a model that a backend has compiled."""

import copy
import operator
from typing import Any

import torch
from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind
from torch.fx import Graph, GraphModule

from rushlight.errors import ExportError
from rushlight.exir import edge, graphs
from rushlight.exir.backend.details import check_compiled
from rushlight.exir.borrowing import Loans
from rushlight.exir.config import ExecutorchBackendConfig, MemoryPlanningPass
from rushlight.exir.delegates import named_data_of
from rushlight.exir.executorch_program import ExecutorchProgramManager
from rushlight.formats import NamedDataStoreOutput
from rushlight.formats.schema import CompileSpec, Program
from rushlight.turns import in_turn


class LoweredBackendModule(torch.nn.Module):
    """Runs as its original program in PyTorch, and is exported as one call to its backend.

    PyTorch recognises this class by its name.
    """

    def __init__(
        self,
        edge_program: ExportedProgram | None,
        backend_id: str,
        processed_bytes: bytes,
        compile_specs: list[CompileSpec],
        named_data_store_output: NamedDataStoreOutput | None = None,
    ) -> None:
        super().__init__()
        check_compiled(processed_bytes, compile_specs, named_data_store_output)
        self._original_module = edge_program
        self._backend_id = backend_id
        self._processed_bytes = processed_bytes
        self._compile_specs = compile_specs
        self._named_data_store_output = named_data_store_output
        self.meta: dict[str, Any] = {}
        self.loans = Loans()
        named_data = named_data_store_output.buffers if named_data_store_output else []
        for data in (processed_bytes, *named_data):
            self.loans.add(f"The data of {backend_id}", data)

    @property
    def original_module(self) -> ExportedProgram | None:
        return self._original_module

    @property
    def backend_id(self) -> str:
        return self._backend_id

    @property
    def processed_bytes(self) -> bytes:
        return self._processed_bytes

    @property
    def compile_specs(self) -> list[CompileSpec]:
        return self._compile_specs

    @property
    def named_data_store_output(self) -> NamedDataStoreOutput | None:
        return self._named_data_store_output

    def forward(self, *args: Any) -> Any:
        if self._original_module is None:
            raise ExportError(
                f"This module for {self._backend_id} has no original program for PyTorch to run."
            )
        return executorch_call_delegate(self, *args)

    def program(
        self, emit_stacktrace: bool = False, memory_planning: MemoryPlanningPass | None = None
    ) -> Program:
        """A program whose `forward` is one call to this delegate."""
        return self._alone(memory_planning, emit_stacktrace=emit_stacktrace).executorch_program

    def buffer(
        self,
        extract_delegate_segments: bool = False,
        segment_alignment: int = 128,
        constant_tensor_alignment: int | None = None,
        delegate_alignment: int | None = None,
        memory_planning: MemoryPlanningPass | None = None,
    ) -> bytes:
        """`program` as a `.pte`."""
        return self._alone(
            memory_planning,
            extract_delegate_segments=extract_delegate_segments,
            segment_alignment=segment_alignment,
            constant_tensor_alignment=constant_tensor_alignment,
            delegate_alignment=delegate_alignment,
        ).buffer

    @in_turn
    def _alone(
        self, planning: MemoryPlanningPass | None, **options: Any
    ) -> ExecutorchProgramManager:
        planning = planning or MemoryPlanningPass()
        config = ExecutorchBackendConfig(memory_planning_pass=planning, **options)
        program = _calling(self)
        edge.normalise(program)
        return ExecutorchProgramManager({"forward": program}, {}, config, named_data_of([program]))

    def __deepcopy__(self, memo: dict[int, Any]) -> LoweredBackendModule:
        # The program and its data never change, and PyTorch copies modules freely while tracing.
        duplicate = LoweredBackendModule(
            self._original_module,
            self._backend_id,
            self._processed_bytes,
            copy.deepcopy(self._compile_specs, memo),
            self._named_data_store_output,
        )
        duplicate.meta, duplicate.loans = dict(self.meta), self.loans
        return duplicate


def _calling(lowered: LoweredBackendModule) -> ExportedProgram:
    """A program that only calls the delegate, which keeps its weights and state to itself."""
    if (original := lowered.original_module) is None:
        raise ExportError(
            f"This module for {lowered.backend_id} has no original program to give its signature."
        )
    signature, graph, name = original.graph_signature, Graph(), "lowered_module_0"
    inputs = []
    for node in graphs.user_inputs(original):
        inputs.append(graph.node_copy(node))
        inputs[-1].name = node.name  # fx renames an input called `input`.
    outputs = [
        (spec, graphs.value_of(result))
        for spec, result in zip(signature.output_specs, graphs.results(original.graph), strict=True)
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    call = graph.call_function(executorch_call_delegate, (graph.get_attr(name), *inputs))
    call.meta["val"] = tuple(value for _, value in outputs)
    items = [graph.call_function(operator.getitem, (call, i)) for i in range(len(outputs))]
    for item, value in zip(items, call.meta["val"], strict=True):
        item.meta["val"] = value
    graph.output(tuple(items))
    program = copy.copy(original)
    program._graph_signature = ExportGraphSignature(
        signature.input_specs, [spec for spec, _ in outputs]
    )
    return graphs.with_graph_module(program, GraphModule({name: lowered}, graph))
