"""Between a program, whose weights are inputs, and the module that torchao edits.

PyTorch's own way back is a new export, which is slow and forgets dynamic shapes.
"""

import copy
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from rushlight.exir import graphs, tracing

QUANTIZED_LIBRARIES = ("quantized_decomposed", "torchao", "rushlight")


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


def functional(program: ExportedProgram) -> ExportedProgram:
    """A copy in which nothing changes in place, since quantizing an operand copies it."""
    edited = graphs.copy_program(program)
    changing = [node for node in edited.graph.nodes if _mutates(node)]
    if not all(_pure_form(node) and _is_private(node.args[0]) for node in changing):
        return tracing.functionalise(program)
    for node in changing:
        with edited.graph.inserting_before(node):
            pure = edited.graph.call_function(_pure_form(node), node.args, node.kwargs)
        pure.meta = node.meta
        node.replace_all_uses_with(pure)
        edited.graph.erase_node(node)
    graphs.finish_editing(edited)
    return edited


def _mutates(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    return any(_mutates(each) for body in graphs.bodies_of(node) for each in body.graph.nodes)


def _pure_form(node: Node) -> Any:
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return None
    dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes}
    if len(dtypes) > 1 or not target._opname.endswith("_"):  # The pure form would promote.
        return None
    return getattr(getattr(torch.ops.aten, target._opname[:-1], None), target._overloadname, None)


def _is_private(node: Any) -> bool:
    """Whether only one call can see the node's memory."""
    if not isinstance(node, Node) or not isinstance(node.target, OpOverload):
        return False
    # Dropout hands back its own input in evaluation mode.
    aliases = node.target._schema.returns[0].alias_info or "dropout" in node.target._opname
    return len(node.users) == 1 and (not aliases or _is_private(node.args[0]))


def state_of(program: ExportedProgram) -> dict[Node, tuple[str, torch.Tensor]]:
    mutated = graphs.mutated_names(program)
    return {n: held for n, held in graphs.stored_tensors(program).items() if held[0] in mutated}


def unlift(program: ExportedProgram) -> GraphModule:
    """A module that holds the constants. It takes the state and the user's inputs, flat."""
    module = graphs.copy_graph_module(program.graph_module)
    stored, state = graphs.stored_tensors(program), state_of(program)
    inputs = graphs.placeholders(module.graph)
    first_call = next(node for node in module.graph.nodes if node.op != "placeholder")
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
    stored, state = graphs.stored_tensors(program), state_of(program)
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


def is_conversion(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in QUANTIZED_LIBRARIES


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
