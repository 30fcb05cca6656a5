"""The kinds of operator that quantization tells apart, as `torch.export` spells them."""

from collections.abc import Collection

import torch
from torch.fx import Node

from rushlight.exir.graphs import modules_around
from rushlight.exir.traits import CLAMPS, overloads

aten = torch.ops.aten

LINEAR, EMBEDDING = aten.linear.default, aten.embedding.default
TRANSPOSED = overloads("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
CONVOLUTIONS = overloads("conv1d", "conv2d", "conv3d") | TRANSPOSED
WEIGHTED = {LINEAR, EMBEDDING, *CONVOLUTIONS}
OTHER_WEIGHTED = overloads(
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "bilinear"),
    *("embedding_bag", "convolution", "addmm"),
)
MATMULS = overloads("einsum", "matmul", "mm", "bmm", "baddbmm", "tensordot")

BATCH_NORMS = {aten.batch_norm.default, aten.native_batch_norm.default}
SUMS = {aten.add.Tensor}
# These compute new values, so their results have a range of their own.
RESCALING = (
    SUMS
    | CLAMPS
    | overloads("avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
    | {aten.mean.dim}
)


def weight_of(layer: Node) -> Node:
    return layer.args[0 if layer.target is EMBEDDING else 1]  # type: ignore[return-value]


def operands_of(node: Node) -> list[Node]:
    """The tensors that a node reads, without its sizes."""
    return [each for each in node.all_input_nodes if torch.is_tensor(each.meta.get("val"))]


def is_within(node: Node, modules: Collection[str]) -> bool:
    """Containers such as ModuleList are never called, so they show only as a path's start."""
    return any(f"{path}.".startswith(f"{m}.") for path in modules_around(node) for m in modules)
