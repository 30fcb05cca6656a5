"""The example backend, under the names that ExecuTorch's export tutorial gives its own toy one.

The payloads are this folder's, so they run on `ExampleRunner` and not on ExecuTorch's demo.
"""

from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.backends.example.lowering import ExampleBackend, is_supported
from rushlight.exir import ops
from rushlight.exir.backend import DelegationSpec, Partitioner, PartitionResult, tag_supported_nodes

__all__ = ["AddMulPartitionerDemo", "BackendWithCompilerDemo"]


class BackendWithCompilerDemo(ExampleBackend):
    """Only its id differs."""


class AddMulPartitionerDemo(Partitioner):
    """Delegates sums and matrix products."""

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        spec = DelegationSpec(BackendWithCompilerDemo.__name__, [])
        tags = tag_supported_nodes(exported_program, _is_sum_or_matmul, spec)
        return PartitionResult(exported_program, tags)


def _is_sum_or_matmul(node: Node) -> bool:
    wanted = ops.edge.aten.add.Tensor, ops.edge.aten.mm.default
    return node.target in wanted and is_supported(node)
