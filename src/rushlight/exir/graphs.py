"""Reading, copying and editing exported programs without tracing them again."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch._export.passes._node_metadata_hook import _EMPTY_NN_MODULE_STACK_KEY
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from rushlight.errors import ExportError, UnsupportedError

STATE_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
QUANTIZED_LIBRARIES = ("quantized_decomposed", "torchao", "rushlight")
_IS_STATE = "is_state"
_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "debug_handle")
_SYMBOLIC_ARGUMENTS = {
    torch.SymInt: SymIntArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymBool: SymBoolArgument,
}


def placeholders(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def after_inputs(graph: Graph) -> Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def results(graph: Graph) -> list[Any]:
    return pytree.tree_leaves(graph.output_node().args)


def inputs_of(program: ExportedProgram) -> dict[Node, InputSpec]:
    return dict(zip(placeholders(program.graph), program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    return [node for node, spec in inputs_of(program).items() if spec.kind == InputKind.USER_INPUT]


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensor, symbolic number or constant that stood for each flat input."""
    return [node.meta.get("val") for node in user_inputs(program)]


def input_names(program: ExportedProgram) -> list[str]:
    """A name for each flat input: the parameter's, followed by the path into a container."""
    signature = program.module_call_graph[0].signature
    if not signature or not signature.forward_arg_names:
        return [node.name for node in user_inputs(program)]
    positional, keywords = program.call_spec.in_spec.children()
    names = [*signature.forward_arg_names[: positional.num_children], *keywords.context]
    arguments = zip(names, [*positional.children(), *keywords.children()], strict=True)
    return [name + path for name, tree in arguments for path in leaf_paths(tree)]


def leaf_paths(tree: pytree.TreeSpec) -> list[str]:
    """Such as `['boxes'][0]`. PyTorch's own would build each container, which some refuse."""
    if tree.is_leaf():
        return [""]
    if fields := getattr(tree.context, "_fields", None):
        steps = [f".{name}" for name in fields]
    elif issubclass(tree.type, Mapping) and len(tree.context or ()) == tree.num_children:
        steps = [f"[{key!r}]" for key in tree.context]
    elif dataclasses.is_dataclass(tree.type) and isinstance(tree.context, list):
        steps = [f".{name}" for name in tree.context[0]]
    else:
        steps = [f"[{position}]" for position in range(tree.num_children)]
    pairs = zip(steps, tree.children(), strict=True)
    return [step + path for step, child in pairs for path in leaf_paths(child)]


def stored_tensors(program: ExportedProgram) -> dict[Node, tuple[str, torch.Tensor]]:
    """The name and value behind each placeholder of a parameter, buffer or constant."""
    tensors = {**program.constants, **program.state_dict}
    return {
        node: (spec.target, tensor)
        for node, spec in inputs_of(program).items()
        if spec.target is not None and isinstance(tensor := tensors.get(spec.target), torch.Tensor)
    }


def mutated_names(program: ExportedProgram) -> set[str | None]:
    """What the program changes, and what `mark_shared_state` found that other methods do."""
    specs = program.graph_signature.output_specs
    shared = {spec.target for node, spec in inputs_of(program).items() if node.meta.get(_IS_STATE)}
    return shared | {spec.target for spec in specs if spec.kind in STATE_MUTATIONS}


def written_inputs(graph: Graph) -> set[Node]:
    """The inputs, stored ones included, that a graph changes in place, even through a view."""
    return written_nodes(graph).intersection(placeholders(graph))


def written_nodes(graph: Graph) -> set[Node]:
    """As `written_inputs`, with the results of calls too."""
    written: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.target, OpOverload):
            given = arguments_of(node)
            for parameter in node.target._schema.arguments:
                alias = parameter.alias_info
                if alias and (alias.is_write or node in written):
                    written.update(pytree.tree_leaves(given[parameter.name]))
        elif node.target is operator.getitem and node in written:
            written.add(node.all_input_nodes[0])
        for body in bodies_of(node):  # such as a block under torch.no_grad
            inner, operands = written_inputs(body.graph), pytree.tree_leaves(node.args)
            pairs = zip(reversed(placeholders(body.graph)), reversed(operands), strict=False)
            written.update(operand for own, operand in pairs if own in inner)
    return written


def state_of(program: ExportedProgram) -> dict[Node, tuple[str, torch.Tensor]]:
    """The stored tensors that a method changes."""
    mutated = mutated_names(program)
    return {node: held for node, held in stored_tensors(program).items() if held[0] in mutated}


def constants_of(program: ExportedProgram) -> dict[Node, torch.Tensor]:
    """The stored tensors that no method changes."""
    mutated, stored = mutated_names(program), stored_tensors(program)
    return {node: tensor for node, (name, tensor) in stored.items() if name not in mutated}


def mark_shared_state(program: ExportedProgram, methods: Iterable[ExportedProgram]) -> None:
    """A buffer that `program` only reads is no constant if another method changes it."""
    states = [
        (name, tensor)
        for method in methods
        for mutated in [mutated_names(method)]
        for name, tensor in stored_tensors(method).values()
        if name in mutated
    ]
    for node, (name, tensor) in stored_tensors(program).items():
        node.meta[_IS_STATE] = any(
            memory_of(tensor) == memory_of(state) or (name == its_name and are_equal(tensor, state))
            for its_name, state in states
        )


def memory_of(tensor: torch.Tensor) -> Hashable:
    # Empty tensors all have address 0.
    address = tensor.data_ptr() or id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride()


def are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def arguments_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, in declared order, with defaults filled in."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = {p.name: value for p, value in zip(parameters, node.args, strict=False)}
    given.update(node.kwargs)
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def value_of(argument: Any) -> Any:
    """The fake tensors and symbolic numbers that an argument stands for."""
    return torch.fx.map_arg(argument, lambda node: node.meta["val"])


def attribute_of(node: Node) -> Any:
    """What a `get_attr` node fetches."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def bodies_of(node: Node) -> list[GraphModule]:
    """The graphs that a branch or a loop runs."""
    attributes = (attribute_of(each) for each in node.all_input_nodes if each.op == "get_attr")
    return [each for each in attributes if isinstance(each, GraphModule)]


def all_nodes(graph: Graph) -> list[Node]:
    """The nodes of a graph, each followed by those of its bodies."""
    return [
        each
        for node in graph.nodes
        for each in (node, *(n for body in bodies_of(node) for n in all_nodes(body.graph)))
    ]


def modules_around(node: Node) -> list[str]:
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def module_path(node: Node) -> str:
    path = next(reversed(modules_around(node)), "")
    return "" if path == _EMPTY_NN_MODULE_STACK_KEY else path  # torch's mark on nodes that it adds


def place(node: Node) -> str:
    path = module_path(node)
    return f"in {path}" if path else "in the model's own forward"


def origin(node: Node) -> dict[str, Any]:
    """The metadata that says where in the user's model a node came from."""
    return {key: node.meta[key] for key in _ORIGIN_KEYS if key in node.meta}


def refuse_nodes(heading: str, problems: Iterable[tuple[str, Node]]) -> None:
    """Raise one error that lists every problem with the layers that have it, if there are any."""
    places: dict[str, dict[str, None]] = {}
    for problem, node in problems:
        places.setdefault(problem, {})[place(node)] = None
    if places:
        lines = [f"  {problem}: {', '.join(where)}" for problem, where in places.items()]
        raise UnsupportedError("\n".join([heading, *lines]))


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    for node in graph.nodes:
        if mode := getattr(node.meta.get("val"), "fake_mode", None):
            return mode
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


def insert_call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call ahead of `before`, as part of the same layer."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    with fake_mode_of(before.graph):
        node.meta = origin(before) | {"val": target(*value_of(args), **value_of(kwargs))}
    return node


def retarget(node: Node, target: OpOverload, /, *args: Any, **kwargs: Any) -> None:
    """Replace a call. fx indexes nodes by target, so assigning one would mislead `find_nodes`."""
    with node.graph.inserting_before(node):
        replacement = node.graph.create_node("call_function", target, args, kwargs, target._opname)
    replacement.meta = node.meta
    replace(node, replacement)


def replace(node: Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)


def add_constants(program: ExportedProgram, tensors: list[torch.Tensor]) -> list[Node]:
    """Lift tensors to inputs of the program, where constants go: ahead of the user's."""
    graph, specs = program.graph, program.graph_signature.input_specs
    position = len(specs) - len(user_inputs(program))
    anchor = list(graph.nodes)[position]
    mode = fake_mode_of(graph)
    numbered = (f"_lifted_tensor_constant{number}" for number in itertools.count())
    nodes, names = [], (name for name in numbered if name not in program.constants)
    for tensor in tensors:
        with graph.inserting_before(anchor):
            node = graph.placeholder(next(names))
        node.target = node.name
        node.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
        program.constants[node.name] = tensor
        nodes.append(node)
    specs[position:position] = [
        InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name) for node in nodes
    ]
    return nodes


def copy_graph_module(module: GraphModule) -> GraphModule:
    """A copy with its own nodes and metadata, which shares tensors and lowered modules."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "placeholder":
            # The signature refers to inputs by name, and fx renames ones such as `input`.
            copies[node].name = node.name
    duplicate = GraphModule(module, graph)
    duplicate.meta = dict(module.meta)
    for name, child in list(duplicate.named_children()):
        if isinstance(child, GraphModule):
            setattr(duplicate, name, copy_graph_module(child))
    return duplicate


def copy_program(program: ExportedProgram) -> ExportedProgram:
    return with_graph_module(program, copy_graph_module(program.graph_module))


def with_graph_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """A program like `program` around another graph, whose inputs are among the program's."""
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    inputs = placeholders(module.graph)
    if unknown := [node.name for node in inputs if node.name not in specs]:
        raise ExportError(f"A pass added inputs that the program's signature lacks: {unknown}.")
    updated = copy.copy(program)
    updated._graph_module = module
    module.meta = program.graph_module.meta | module.meta
    updated._state_dict = dict(program.state_dict)
    updated._constants = dict(program.constants)
    updated._graph_signature = ExportGraphSignature(
        [copy.copy(specs[node.name]) for node in inputs], program.graph_signature.output_specs
    )
    finish_editing(updated)
    return updated


def finish_editing(program: ExportedProgram) -> None:
    """Bring the signature's outputs and the module's code in line with an edited graph."""
    signature, outputs = program.graph_signature, results(program.graph)
    if len(outputs) != len(signature.output_specs):
        raise ExportError(
            f"A pass changed the number of results from {len(signature.output_specs)} "
            f"to {len(outputs)}."
        )
    signature.output_specs = [
        dataclasses.replace(spec, arg=signature_argument(output))
        for spec, output in zip(signature.output_specs, outputs, strict=True)
    ]
    for body in [body for node in all_nodes(program.graph) for body in bodies_of(node)]:
        body.recompile()
    program.graph_module.recompile()


def signature_argument(value: Any) -> Any:
    if not isinstance(value, Node):
        return ConstantArgument("", value)
    return _SYMBOLIC_ARGUMENTS.get(type(value.meta.get("val")), TensorArgument)(value.name)
