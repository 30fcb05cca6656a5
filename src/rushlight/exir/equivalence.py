"""Whether two traces call the same operators, though one may have fixed some sizes."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from rushlight.exir import graphs
from rushlight.exir.borrowing import bytes_of

aten = torch.ops.aten

_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
# Tracing leaves these out where it can tell that they change nothing.
_MAY_DO_NOTHING = {
    aten.alias.default,
    aten.contiguous.default,
    aten.expand.default,
    aten.reshape.default,
    aten.slice.Tensor,
    aten.view.default,
}


def listing(program: ExportedProgram, meaning: Callable[[Any], Any]) -> list[Any]:
    """A value that is equal for equal computations.

    `meaning` gives something comparable for a number, or None if the number depends on data.
    """
    stored, inputs = graphs.stored_tensors(program), dict[Node, Any]()
    for node, spec in graphs.inputs_of(program).items():
        if spec.kind == InputKind.CONSTANT_TENSOR and node in stored:
            tensor = stored[node][1]
            inputs[node] = tensor.dtype, tensor.shape, hashlib.sha1(bytes_of(tensor)).digest()
        else:
            inputs[node] = spec.target or node.name
    return [program.call_spec.out_spec, *_steps(program.graph, inputs, meaning)]


def listing_as_traced(program: ExportedProgram) -> list[Any]:
    """For traces of the same inputs, whose sizes have the same symbols."""

    def meaning(number: Any) -> Any:
        is_from_data = hasattr(number, "node") and number.node.hint is None
        return None if is_from_data else repr(number)

    return listing(program, meaning)


def _steps(graph: Graph, inputs: dict[Node, Any], meaning: Callable[[Any], Any]) -> list[Any]:
    names, steps = dict(inputs), list[Any]()

    def is_known(node: Node) -> bool:
        value = node.meta.get("val")
        return isinstance(value, _NUMBERS) and meaning(value) is not None

    def name(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return meaning(argument) if isinstance(argument, _NUMBERS) else argument
        return meaning(argument.meta["val"]) if is_known(argument) else names[argument]

    def shape(node: Node) -> list[Any]:
        return list(map(meaning, getattr(node.meta.get("val"), "shape", ())))

    for node in _needed(graph, is_known):
        if node.op == "get_attr" and isinstance(body := graphs.attribute_of(node), GraphModule):
            operands = {each: n for n, each in enumerate(graphs.placeholders(body.graph))}
            names[node] = _steps(body.graph, operands, meaning)
        elif node.target in _MAY_DO_NOTHING and None not in shape(node) == shape(node.args[0]):  # type: ignore[arg-type]
            names[node] = name(node.args[0])
        elif node.op != "placeholder":
            names[node] = "step", len(steps)
            has_schema = hasattr(node.target, "_schema")
            arguments: Any = graphs.arguments_of(node) if has_schema else (node.args, node.kwargs)
            if node.target is aten._assert_scalar.default:
                arguments = node.args[0]  # Its message has the name of a symbol.
            steps.append((node.target, map_aggregate(arguments, name), shape(node)))
    return steps


def _needed(graph: Graph, is_known: Callable[[Node], bool]) -> list[Node]:
    """The nodes that have an effect, or lead to one, apart from arithmetic on known sizes."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target is aten._assert_scalar.default:
            is_needed = isinstance(node.args[0], Node) and not is_known(node.args[0])
        elif node.target is aten._assert_tensor_metadata.default or is_known(node):
            is_needed = False
        else:
            has_effect = node.is_impure() or bool(graphs.bodies_of(node))
            is_needed = has_effect or not needed.isdisjoint(node.users)
        if is_needed:
            needed.add(node)
    return [node for node in graph.nodes if node in needed]
