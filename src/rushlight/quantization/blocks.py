"""Opening blocks such as `torch.no_grad`, which PyTorch traces as graphs of their own."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.exir import graphs, tracing
from rushlight.quantization.layers import WEIGHTED, weight_of

_GRADIENT_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def inlined(program: ExportedProgram) -> ExportedProgram:
    """The program with each block's nodes in its own graph, where quantizers look for layers."""
    if not _blocks(program):
        return program
    edited = graphs.copy_program(program)
    while plain := [block for block in _blocks(edited) if not _casts(block)]:
        for block in plain:
            _inline(block)
    graphs.finish_editing(edited)
    return _retraced(edited) if _blocks(edited) else edited


def _retraced(program: ExportedProgram) -> ExportedProgram:
    """Only a trace spells out autocast's casts. It forgets the layers, which weights then name."""
    traced = tracing.functionalise(program)
    parameters = traced.graph_signature.inputs_to_parameters
    for layer in (node for node in traced.graph.nodes if node.target in WEIGHTED):
        weight = weight_of(layer)
        if weight.target is torch.ops.aten._to_copy.default:
            weight = weight.all_input_nodes[0]
        path = parameters.get(weight.name, "").rpartition(".")[0]
        if path and path not in graphs.modules_around(layer):
            layer.meta["nn_module_stack"] = layer.meta.get("nn_module_stack", {}) | {
                path: (path, "")
            }
    return traced


def _blocks(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.target in (_GRADIENT_MODE, _AUTOCAST)]


def _casts(node: Node) -> bool:
    if node.target is not _AUTOCAST:
        return False
    device, _, enabled = node.args[:3]
    return bool(enabled and device == "cpu")


def _inline(block: Node) -> None:
    """A block's arguments are its settings, its body, and then the body's operands."""
    graph, fetch = block.graph, block.all_input_nodes[0]
    body, operands = graphs.attribute_of(fetch), block.args[block.args.index(fetch) + 1 :]
    copies: dict = dict(zip(graphs.placeholders(body.graph), operands, strict=True))
    with graph.inserting_before(block):
        results: Any = graph.graph_copy(body.graph, copies)
    for inner in body.graph.find_nodes(op="get_attr"):
        copies[inner].target = name = f"{fetch.target}_{inner.target}"
        setattr(graph.owning_module, name, graphs.attribute_of(inner))
    for item in list(block.users):
        graphs.replace(item, results[item.args[1]])
    graph.erase_node(block)
    graph.erase_node(fetch)
    delattr(graph.owning_module, str(fetch.target))
