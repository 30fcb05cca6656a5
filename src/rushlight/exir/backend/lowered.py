"""A piece of a model that a backend has compiled."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rushlight.errors import ExportError
from rushlight.exir import graphs
from rushlight.formats import NamedDataStore, NamedDataStoreOutput
from rushlight.formats.schema import CompileSpec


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
        self._original_module = edge_program
        self._backend_id = backend_id
        self._processed_bytes = processed_bytes
        self._compile_specs = compile_specs
        self._named_data_store_output = named_data_store_output
        self.meta: dict[str, Any] = {}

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

    def __deepcopy__(self, memo: dict[int, Any]) -> "LoweredBackendModule":
        # The program and its data never change, and PyTorch copies modules freely while tracing.
        duplicate = LoweredBackendModule(
            self._original_module,
            self._backend_id,
            self._processed_bytes,
            copy.deepcopy(self._compile_specs, memo),
            self._named_data_store_output,
        )
        duplicate.meta = dict(self.meta)
        return duplicate


def get_lowered_submodules(graph_module: GraphModule) -> list[tuple[str, Any, Node]]:
    """The name, module and call of each delegate in a graph."""
    calls = [node for node in graph_module.graph.nodes if node.target is executorch_call_delegate]
    return [(call.args[0].target, graphs.attribute_of(call.args[0]), call) for call in calls]


def named_data_of(programs: Iterable[ExportedProgram]) -> NamedDataStoreOutput:
    """What the programs' delegates store by key, including those inside other delegates."""
    store = NamedDataStore()
    pending = list(programs)
    for program in pending:
        for _, lowered, _ in get_lowered_submodules(program.graph_module):
            if lowered.named_data_store_output is not None:
                store.merge_named_data_store(lowered.named_data_store_output)
            if lowered.original_module is not None:
                pending.append(lowered.original_module)
    return store.get_named_data_store_output()
