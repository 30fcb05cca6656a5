"""Between a program, whose weights are inputs, and the module that torchao edits.

PyTorch's own way back is a new export, which is slow and forgets dynamic shapes.
"""

import copy
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from rushlight.exir import graphs
from rushlight.exir.conversions import is_conversion


def tensor_of(module: GraphModule, node: Node) -> torch.Tensor:
    return operator.attrgetter(str(node.target))(module)


def add_tensor(module: GraphModule, name: str, tensor: torch.Tensor) -> Node:
    """A node, at the graph's insertion point, that fetches a new constant."""
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, tensor)
    node = module.graph.get_attr(name)
    node.meta["val"] = graphs.fake_mode_of(module.graph).from_tensor(tensor, static_shapes=True)
    return node


def unlift(program: ExportedProgram) -> GraphModule:
    """A module that holds the constants. It takes the state and the user's inputs, flat."""
    module = graphs.copy_graph_module(program.graph_module)
    stored, state = graphs.stored_tensors(program), graphs.state_of(program)
    inputs = graphs.placeholders(module.graph)
    first_call = graphs.after_inputs(module.graph)
    tied: dict[Any, Node] = {}
    for original, node in zip(graphs.placeholders(program.graph), inputs, strict=True):
        if original not in stored or original in state:
            continue
        tensor = stored[original][1]
        memory = graphs.memory_of(tensor)
        if node.users:
            if memory not in tied:
                learned = isinstance(tensor, torch.nn.Parameter)
                hold: Any = module.register_parameter if learned else module.register_buffer
                hold(original.name, tensor)
                with module.graph.inserting_before(first_call):
                    tied[memory] = module.graph.get_attr(original.name)
                tied[memory].meta = node.meta
            node.replace_all_uses_with(tied[memory])
        module.graph.erase_node(node)
    module.recompile()
    return module


def relift(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """The program that `unlift` was given, around the edited module."""
    graph, mode = module.graph, graphs.fake_mode_of(program.graph)
    stored, state = graphs.stored_tensors(program), graphs.state_of(program)
    specs = graphs.inputs_of(program)
    kept = [node for node in specs if node not in stored or node in state]
    inputs = dict(zip(graphs.placeholders(graph), (specs[node] for node in kept), strict=True))
    for node, original in zip(inputs, kept, strict=True):
        node.name = node.target = original.name
        node.meta = dict(original.meta)

    known = {id(tensor): specs[node] for node, (_, tensor) in stored.items()}
    tensors = dict(state.values())
    lifted: dict[int, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        if not isinstance(tensor := tensor_of(module, node), torch.Tensor):
            continue
        if node.users and id(tensor) not in lifted:
            with graph.inserting_before(None):
                new = lifted[id(tensor)] = graph.placeholder(f"stored_{node.name}")
            new.target = new.name
            new.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
            fresh = InputSpec(InputKind.BUFFER, TensorArgument(""), node.name, persistent=True)
            inputs[new] = spec = copy.copy(known.get(id(tensor), fresh))
            spec.arg = TensorArgument(new.name)
            tensors[str(spec.target)] = tensor
        if node.users:
            node.replace_all_uses_with(lifted[id(tensor)])
        graph.erase_node(node)
    _describe_new_nodes(module, mode)

    order = [InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR]
    ordered = sorted(inputs, key=lambda n: [*order, inputs[n].kind].index(inputs[n].kind))
    for node in reversed(ordered):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    result = copy.copy(program)
    result._graph_module = graphs.copy_graph_module(module)
    result._graph_module.meta = dict(program.graph_module.meta)
    result._graph_signature = ExportGraphSignature(
        [inputs[node] for node in ordered], program.graph_signature.output_specs
    )
    result._state_dict = {k: v for k, v in tensors.items() if k not in program.constants}
    result._constants = {k: v for k, v in tensors.items() if k in program.constants}
    graphs.finish_editing(result)
    return result


def _describe_new_nodes(module: GraphModule, mode: Any) -> None:
    """Give each its fake value and a layer: its source's if it quantizes, else its reader's."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    new = [node for node in calls if is_conversion(node) or "val" not in node.meta]
    for node in new:
        target: Any = node.target
        with mode:
            node.meta["val"] = target(*graphs.value_of(node.args), **graphs.value_of(node.kwargs))
    for node in reversed(new):
        source, reader = (next(iter(n), node) for n in (node.all_input_nodes, node.users))
        produced = node.name.startswith("quantize_per_tensor") and source.op == "call_function"
        node.meta |= graphs.origin(source if produced or reader.op == "output" else reader)
