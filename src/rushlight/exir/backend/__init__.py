"""Delegation: handing parts of an edge program to other compilers and devices."""

from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate

from rushlight.exir.backend.details import (
    BackendDetails,
    DelegationSpec,
    Partitioner,
    PartitionResult,
    PreprocessResult,
)
from rushlight.exir.backend.lowered import LoweredBackendModule
from rushlight.exir.backend.lowering import tag_constant_data, tag_supported_nodes, to_backend
from rushlight.exir.backend.submodules import create_submodule_from_nodes
from rushlight.exir.delegates import (
    format_delegated_graph,
    get_lowered_submodules,
    print_delegated_graph,
)
from rushlight.formats.schema import CompileSpec

__all__ = [
    "BackendDetails",
    "CompileSpec",
    "DelegationSpec",
    "LoweredBackendModule",
    "PartitionResult",
    "Partitioner",
    "PreprocessResult",
    "create_submodule_from_nodes",
    "executorch_call_delegate",
    "format_delegated_graph",
    "get_lowered_submodules",
    "print_delegated_graph",
    "tag_constant_data",
    "tag_supported_nodes",
    "to_backend",
]
