"""A trace for inputs with no elements computes next to nothing, and needs few of the weights."""

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram

from rushlight.exir import graphs, shapes


def drop_empty_work(program: ExportedProgram) -> None:
    """Otherwise the file would hold weights for layers that no delegate takes, a second time."""
    for node in reversed(list(program.graph.nodes)):
        value = node.meta.get("val")
        is_call = isinstance(node.target, OpOverload) and not node.is_impure()
        if is_call and torch.is_tensor(value) and shapes.is_static(value) and not value.numel():
            sizes = [int(size) for size in value.shape]
            graphs.retarget(node, torch.ops.aten.full.default, sizes, 0, dtype=value.dtype)
    program.graph.eliminate_dead_code()
    graphs.finish_editing(program)
