"""Static int8 as TFLite's integer operators need it."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from rushlight.backends.tflite.graph import GREATEST, LEAST, Quantization
from rushlight.backends.tflite.rules.pointwise import SIGNED_UNIT_RANGE, UNIT_RANGE
from rushlight.exir import graphs
from rushlight.exir.traits import JOINS, SHARING_IN_TFLITE, overloads
from rushlight.quantization import Int8Quantizer, regions
from rushlight.quantization.layers import BATCH_NORMS, EMBEDDING, RESCALING, is_within, operands_of

# isort: split
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec

aten = torch.ops.aten

_FIXED: dict[Any, Quantization] = {
    aten.sigmoid.default: UNIT_RANGE,
    aten.softmax.int: UNIT_RANGE,
    aten.tanh.default: SIGNED_UNIT_RANGE,
}
_ADAPTIVE = overloads("adaptive_avg_pool1d", "adaptive_avg_pool2d")
_INTEGER = {*RESCALING, *SHARING_IN_TFLITE, *_FIXED, *BATCH_NORMS, aten.pad.default} | overloads(
    *("sub", "mul", "bmm", "neg", "abs", "mean", "clamp_min", "clamp_max"),
    *("leaky_relu", "hardswish", "hardsigmoid", "gelu", "elu"),
)
_SOFTMAXES = overloads("softmax", "log_softmax")
_MASKING = overloads("add", "sub", "masked_fill", "where")
_BEFORE_SOFTMAX = (
    _MASKING | SHARING_IN_TFLITE | overloads("mul", "div", "neg", "rsub", "expand", "to")
)


class NpuQuantizer(Int8Quantizer):
    """Quantizes every operator that TFLite has in int8, but for those in `left_in_float`."""

    left_in_float: Collection[Any] = ()

    def __init__(self, keep_float: Collection[str] = (), for_training: bool = False) -> None:
        super().__init__(keep_float, True, for_training)

    def objection_to_kind(self, layer: Node) -> str | None:
        if layer.target is EMBEDDING:
            return "it is an embedding table"
        return super().objection_to_kind(layer)

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """TFLite has no SiLU, and the sigmoid in it needs a range of its own."""
        for node in model.graph.find_nodes(op="call_function", target=aten.silu.default):
            gate = graphs.insert_call(node, aten.sigmoid.default, *node.args)
            graphs.replace(node, graphs.insert_call(node, aten.mul.Tensor, *node.args, gate))
        model.recompile()
        return model

    def activations(self, module: GraphModule, layers: list[Node]) -> list[Any]:
        integer, masked = set(layers), _masked_scores(module)
        for node in module.graph.nodes:
            is_item = node.target is operator.getitem and node.args[0] in integer
            if is_item or (self._takes(node) and node not in masked):
                integer.add(node)
        groups = regions.shared_places(module.graph, set(layers), integer, True, _sharers)
        return [(self._spec_of(group), group) for group in groups]

    def _takes(self, node: Node) -> bool:
        by_number = node.target is aten.div.Tensor and isinstance(node.args[1], int | float)
        if not (node.target in _INTEGER or by_number) or node.target in self.left_in_float:
            return False
        floats = all(each.meta["val"].dtype == torch.float32 for each in operands_of(node))
        return floats and not is_within(node, self.keep_float)

    def _spec_of(self, group: list[regions.Place]) -> Any:
        for place in group:
            if isinstance(place, Node) and (fixed := _FIXED.get(place.target)):
                return FixedQParamsQuantizationSpec(
                    torch.int8, fixed.scale, fixed.zero, LEAST, GREATEST, torch.per_tensor_affine
                )
        return self.activation_spec()


def _masked_scores(module: GraphModule) -> set[Node]:
    """Each softmax that may have a mask, and the arithmetic before it. No range holds a mask."""
    masked: set[Node] = set()
    for softmax in (node for node in module.graph.nodes if node.target in _SOFTMAXES):
        region, pending = {softmax}, softmax.all_input_nodes
        while pending:
            node = pending.pop()
            if node not in region and node.target in _BEFORE_SOFTMAX:
                region.add(node)
                pending += node.all_input_nodes
        if any(node.target in _MASKING and len(node.all_input_nodes) > 1 for node in region):
            masked |= region
    return masked


def _sharers(node: Node) -> list[Node]:
    """The sources whose range a node's result has."""
    if node.target is aten.pad.default:
        shares = not graphs.arguments_of(node)["value"]
    elif node.target in _ADAPTIVE:  # A global average is a mean, and deserves finer steps.
        shares = set(graphs.arguments_of(node)["output_size"]) != {1}
    elif node.target in JOINS:  # A fixed range would clip the other parts.
        shares = not any(map(_has_fixed_range, node.all_input_nodes))
    elif node.target is operator.getitem:
        shares = node.all_input_nodes[0].target in SHARING_IN_TFLITE
    else:
        shares = node.target in SHARING_IN_TFLITE
    return (operands_of(node) or node.all_input_nodes) if shares else []


def _has_fixed_range(node: Node) -> bool:
    if node.target in _FIXED:
        return True
    return node.target not in JOINS and any(map(_has_fixed_range, _sharers(node)))
