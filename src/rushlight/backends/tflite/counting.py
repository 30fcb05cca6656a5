"""What the delegation report counts."""

import math
import operator
from collections import Counter
from collections.abc import Iterable

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint

from rushlight.backends.partitioning import fixed_nodes
from rushlight.exir import graphs
from rushlight.exir.backend import executorch_call_delegate
from rushlight.formats.delegation import Partition

aten = torch.ops.aten
# The argument whose last axis is summed over.
_MATMULS = {aten.linear.default: 0, aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1}


def model_operators(program: ExportedProgram) -> list[Node]:
    """The calls that a user would know: no conversions, and no preparation of weights."""
    fixed = fixed_nodes(program)
    return [
        node
        for node in program.graph.nodes
        if node.op == "call_function"
        and node not in fixed
        and node.target not in (operator.getitem, executorch_call_delegate)
        and getattr(node.target, "namespace", None) != "quantized_decomposed"
    ]


def name_of(node: Node) -> str:
    target = node.target
    name = target._opname if isinstance(target, OpOverload) else getattr(target, "__name__", "")
    return name.removesuffix("_copy").strip("_")


def multiply_adds(nodes: Iterable[Node]) -> int:
    return sum(map(_multiply_adds, nodes))


def _multiply_adds(node: Node) -> int:
    if node.target in _MATMULS:
        depth = graphs.value_of(node.args[_MATMULS[node.target]]).shape[-1]  # type: ignore[index]
        return optimization_hint(node.meta["val"].numel() * depth)
    if node.target is aten.convolution.default:
        source, weight, transposed = (graphs.value_of(node.args[i]) for i in (0, 1, 6))
        places = source if transposed else node.meta["val"]
        return optimization_hint(places.numel() * math.prod(weight.shape[1:]))
    return sum(multiply_adds(body.graph.nodes) for body in graphs.bodies_of(node))


def described(
    partition: ExportedProgram, target: str, estimates: dict[str, int], note: str = ""
) -> Partition:
    nodes = model_operators(partition)
    counts = dict(Counter(map(name_of, nodes)))
    return Partition(target, counts, multiply_adds(nodes), estimates, note)
