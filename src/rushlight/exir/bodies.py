"""Edits to the bodies of branches and loops."""

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from rushlight.exir import graphs


def tensor_attributes(program: ExportedProgram) -> dict[Node, torch.Tensor]:
    fetches = (node for node in graphs.all_nodes(program.graph) if node.op == "get_attr")
    return {n: held for n in fetches if isinstance(held := graphs.attribute_of(n), torch.Tensor)}


def lift_tensor_attributes(program: ExportedProgram) -> None:
    """Make constants of the tensors that graphs hold, and pass them to the bodies that use them."""
    tensors = tensor_attributes(program)
    constants = graphs.add_constants(program, list(tensors.values()))
    callers = {
        body.graph: node
        for node in graphs.all_nodes(program.graph)
        for body in graphs.bodies_of(node)
    }
    for node, constant in zip(tensors, constants, strict=True):
        graphs.replace(node, _passed_to(node.graph, constant, callers))
        node.graph.owning_module._buffers.pop(node.target, None)  # type: ignore[union-attr, arg-type]


def _passed_to(graph: Graph, constant: Node, callers: dict[Graph, Node]) -> Node:
    """Every branch and loop ends in a list of operands, which all of its bodies take last."""
    if graph is constant.graph:
        return constant
    caller = callers[graph]
    operands = (*caller.args[-1], _passed_to(caller.graph, constant, callers))  # type: ignore[misc]
    caller.update_arg(len(caller.args) - 1, operands)
    for body in graphs.bodies_of(caller):
        with body.graph.inserting_before(graphs.after_inputs(body.graph)):
            added = body.graph.placeholder(constant.name)
        added.target, added.meta["val"] = added.name, constant.meta["val"]
    return graphs.placeholders(graph)[-1]


def name_layers(program: ExportedProgram) -> None:
    """Tracing forgets the layers in a body. A node gets its weights' layer, or its caller's."""
    parameters = program.graph_signature.inputs_to_parameters
    weights = {
        node: parameters[node.name].rpartition(".")[0]
        for node in graphs.placeholders(program.graph)
        if node.name in parameters
    }
    for caller in graphs.all_nodes(program.graph):
        for body in graphs.bodies_of(caller):
            inputs, operands = graphs.placeholders(body.graph), pytree.tree_leaves(caller.args)
            for node, operand in zip(reversed(inputs), reversed(operands), strict=False):
                if operand in weights:
                    weights[node] = weights[operand]
            for node in body.graph.nodes:
                layers = [weights[each] for each in node.all_input_nodes if each in weights]
                if layers and len(layers) == len(node.all_input_nodes):
                    weights[node] = layers[0]
                if not graphs.module_path(node):
                    own = layers and not graphs.bodies_of(node)
                    path = layers[0] if own else graphs.module_path(caller)
                    node.meta["nn_module_stack"] = {path: (path, "")}
