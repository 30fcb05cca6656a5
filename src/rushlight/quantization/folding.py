"""Bringing each layer to one form before it is quantized: one call, with a stored weight."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rushlight.exir import graphs
from rushlight.exir.conversions import is_conversion
from rushlight.quantization.layers import CONVOLUTIONS, LINEAR, TRANSPOSED, WEIGHTED, weight_of
from rushlight.quantization.unlifting import add_tensor, tensor_of

aten = torch.ops.aten
_MATMULS: dict[Any, tuple[int, int]] = {
    aten.matmul.default: (0, 1),
    aten.mm.default: (0, 1),
    aten.addmm.default: (1, 2),
}


def batch_norms(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=aten.batch_norm.default))


def fold(module: GraphModule, norms: list[Node]) -> None:
    constant: set[Node] = set()
    for node in list(module.graph.nodes):
        if _is_constant(node, constant):
            constant.add(node)
        if node.target in _MATMULS and node not in constant:
            _as_linear(module, node, constant)
        weight = weight_of(node) if node.target in WEIGHTED else None
        if weight in constant and weight.op != "get_attr":
            node.replace_input_with(weight, _stored(module, node, _value(module, weight)))
    for node in norms:
        _fold_batch_norm(module, node)
    for node in batch_norms(module):
        _respell_batch_norm(node)
    module.graph.eliminate_dead_code()
    module.recompile()


def _is_constant(node: Node, constant: set[Node]) -> bool:
    if node.op == "get_attr":
        return torch.is_tensor(graphs.attribute_of(node))
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    sources = node.all_input_nodes
    foldable = node.op == "call_function" and not random and not is_conversion(node)
    return foldable and bool(sources) and constant.issuperset(sources)


def _value(module: GraphModule, root: Node) -> Any:
    values: dict[Node, Any] = {}

    def evaluate(node: Node) -> Any:
        if node.op == "get_attr":
            return tensor_of(module, node).detach()
        if node not in values:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), evaluate)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    return evaluate(root)


def _stored(module: GraphModule, layer: Node, tensor: torch.Tensor, role: str = "weight") -> Node:
    name = (graphs.module_path(layer) or layer.name).replace(".", "_")
    with module.graph.inserting_before(layer):
        return add_tensor(module, f"folded_{name}_{role}", tensor.contiguous())


def _as_linear(module: GraphModule, node: Node, constant: set[Node]) -> None:
    """`x @ weight + bias`, as GPT-2 and many hand-written models spell a linear layer."""
    x, weight = (node.args[position] for position in _MATMULS[node.target])
    bias = node.args[0] if node.target is aten.addmm.default else None
    if weight not in constant or graphs.value_of(weight).dim() != 2 or node.kwargs:
        return
    if bias is not None and graphs.value_of(bias).shape != graphs.value_of(weight).shape[1:]:
        return
    rows = _stored(module, node, _value(module, weight).T)  # type: ignore[arg-type]
    graphs.retarget(node, LINEAR, x, rows, bias)


def _fold_batch_norm(module: GraphModule, norm: Node) -> None:
    layer, *statistics, training, _, eps, _ = graphs.arguments_of(norm).values()
    by_rows = layer.target is LINEAR and graphs.value_of(layer).dim() == 2
    if training or len(layer.users) > 1 or not (by_rows or layer.target in CONVOLUTIONS):
        return
    arguments = graphs.arguments_of(layer)
    parts = [arguments["weight"], arguments["bias"], *statistics]
    if any(part is not None and part.op != "get_attr" for part in parts):
        return
    weight, bias, gain, shift, mean, variance = (part and _value(module, part) for part in parts)
    if not by_rows and graphs.value_of(layer).dim() != weight.dim():
        return  # Without a batch axis, the norm's channels are not the convolution's.
    factor = (variance.double() + eps).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if bias is None else bias) - mean) * factor + (0 if shift is None else shift)
    if layer.target in TRANSPOSED:
        groups = arguments["groups"]
        each = factor.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
    else:
        each = factor[:, None]
    scaled = weight * each.to(weight.dtype).view(*each.shape, *[1] * (weight.dim() - 2))
    arguments["weight"] = _stored(module, layer, scaled)
    arguments["bias"] = _stored(module, layer, bias.to(weight.dtype), "bias")
    layer.args, layer.kwargs = tuple(arguments.values()), {}
    graphs.replace(norm, layer)


def _respell_batch_norm(norm: Node) -> None:
    """Hide it from torchao, which would fold it even where that changes the answer."""
    *arguments, _ = graphs.arguments_of(norm).values()
    results = graphs.insert_call(norm, aten.native_batch_norm.default, *arguments)
    graphs.replace(norm, graphs.insert_call(norm, operator.getitem, results, 0))
