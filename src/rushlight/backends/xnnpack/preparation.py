"""Edits that ready a quantized program for partitioning, and for ExecuTorch's own kernels."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.backends.xnnpack.quantization import unpacked
from rushlight.exir import graphs
from rushlight.exir.conversions import INT4, copy_for_readers, dequantizes, dynamic_chain, name_of

aten = torch.ops.aten


# Files name this `quantized_decomposed::embedding_4bit`, which has the even column high.
@torch.library.custom_op("rushlight::embedding_4bit", mutates_args=())
def _embedding_4bit(
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    weight_zero_points: torch.Tensor | None,
    weight_quant_min: int,
    weight_quant_max: int,
    indices: torch.Tensor,
) -> torch.Tensor:
    rows = indices.flatten()
    steps = unpacked(_swapped_halves(weight[rows])).unflatten(1, (weight_scales.shape[1], -1))
    return (steps * weight_scales[rows, :, None]).view(*indices.shape, 2 * weight.shape[1])


@_embedding_4bit.register_fake
def _(weight: torch.Tensor, scales: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    return scales.new_empty(*others[-1].shape, 2 * weight.shape[1])


def _swapped_halves(packed: torch.Tensor) -> torch.Tensor:
    return packed << 4 | packed >> 4


def prepared(program: ExportedProgram) -> ExportedProgram:
    if not any(map(dequantizes, program.graph.nodes)):
        return program
    program = graphs.copy_program(program)
    weights = [node for node in graphs.stored_tensors(program) if any(map(dequantizes, node.users))]
    for node in list(filter(dequantizes, program.graph.nodes)):
        if name_of(node) == INT4:
            _look_up_packed_rows(program, node)
        chain = dynamic_chain(node) or [node]
        copy_for_readers(chain, list(node.users))
        graphs.erase_unused(reversed(chain))
    graphs.erase_unused(weights)
    return graphs.with_graph_module(program, program.graph_module)


def _look_up_packed_rows(program: ExportedProgram, table: Node) -> None:
    lookups = [user for user in table.users if user.target is aten.embedding.default]
    if not lookups:
        return
    stored = graphs.stored_tensors(program)
    packed, scales = (stored[each][1] for each in table.all_input_nodes)
    weights = graphs.add_constants(program, [_swapped_halves(packed), scales.float()])
    for lookup in lookups:
        ids = lookup.args[1]
        if graphs.value_of(ids).dtype != torch.int64:
            ids = graphs.insert_call(lookup, aten._to_copy.default, ids, dtype=torch.int64)
        operator = torch.ops.rushlight.embedding_4bit.default
        graphs.replace(lookup, graphs.insert_call(lookup, operator, *weights, None, -8, 7, ids))
