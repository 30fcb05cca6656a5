"""Which layers were quantized, and why the others were not."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule, Node

from rushlight.exir import graphs
from rushlight.exir.conversions import INT4, is_conversion, name_of
from rushlight.quantization.layers import MATMULS, OTHER_WEIGHTED, WEIGHTED, is_within, weight_of
from rushlight.quantization.quantizers import KEPT, Int4Quantizer, LayerQuantizer

_NOTES = "rushlight_notes"
_SHOWN = 4


@dataclass
class Report:
    """Layers with weights, by module path. One in the model's own `forward` has its node's name."""

    quantized: dict[str, str] = field(default_factory=dict)
    """The type of each quantized layer's weights."""
    in_float: dict[str, str] = field(default_factory=dict)
    """The reason for each of the others."""
    errors: dict[str, float] = field(default_factory=dict)
    """For each float result, the greatest relative error that the export's check met."""

    def note_objections(self, module: GraphModule, quantizer: Any, kept: Collection[str]) -> None:
        for node in graphs.all_nodes(module.graph):
            if node.target in WEIGHTED or node.target in OTHER_WEIGHTED or _has_weight(node):
                node.meta[_NOTES] = (
                    _objection(node, module, quantizer, kept),
                    _remark(node, quantizer),
                )

    def note_float_inputs(self, reasons: dict[Node, str]) -> None:
        for node, reason in reasons.items():
            if _NOTES in node.meta:
                remark = f" with a float input, as that {reason}"
                node.meta[_NOTES] = node.meta[_NOTES][0], remark

    def note_results(self, module: GraphModule, is_alternative: bool = False) -> None:
        """A trace for some other sizes adds only the layers that the first one lacks."""
        known = {*self.quantized, *self.in_float} if is_alternative else set()
        for node in graphs.all_nodes(module.graph):
            if _NOTES in node.meta and not is_conversion(node) and node.op == "call_function":
                name = graphs.module_path(node) or node.name
                reason, remark = node.meta.pop(_NOTES)
                if name in known:
                    continue
                if node.target in WEIGHTED and is_conversion(weight := weight_of(node)):
                    self.quantized[name] = _weight_type(weight) + remark
                else:
                    self.in_float[name] = reason

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for name, kind in self.quantized.items():
            groups.setdefault(kind, []).append(name)
        for name, reason in self.in_float.items():
            groups.setdefault(f"float, as {reason}", []).append(name)
        lines = []
        for heading, names in groups.items():
            more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            listed = f": {', '.join(names[:_SHOWN])}{more}" if ", as " in heading else ""
            lines.append(f"{len(names)} layer{'s' * (len(names) > 1)} in {heading}{listed}")
        lines = lines or ["The model has no layers with weights to quantize"]
        worst = sorted(self.errors, key=self.errors.__getitem__, reverse=True)[:_SHOWN]
        return lines + [f"The error of {name} is {_described(self.errors[name])}" for name in worst]


def _described(error: float) -> str:
    if not 0 < error < math.inf:
        return "unbounded" if error else "0"
    return f"{100 * error:.2g}% ({-20 * math.log10(error):.0f} dB)" if error < 1 else f"{error:.0%}"


def _has_weight(node: Node) -> bool:
    """Whether the node is a product with a parameter, or with a view of one."""

    def is_stored(source: Node) -> bool:
        while len(source.all_input_nodes) == 1:
            (source,) = source.all_input_nodes
        return source.op == "get_attr"

    return node.target in MATMULS and any(map(is_stored, node.all_input_nodes))


def _objection(node: Node, module: GraphModule, quantizer: Any, kept: Collection[str]) -> str:
    if is_within(node, kept):
        return KEPT
    if node.graph is not module.graph:
        return "it is inside a branch or a loop"
    if not isinstance(quantizer, LayerQuantizer):
        return f"{type(quantizer).__name__} left it so"
    if node.target not in WEIGHTED:
        return f"{str(node.target).split('.')[1]} has no quantized form"
    return quantizer.objection(node) or ""


def _remark(node: Node, quantizer: Any) -> str:
    """Why a layer would be int8 where int4 was asked for."""
    if not isinstance(quantizer, Int4Quantizer) or node.target not in WEIGHTED:
        return ""
    width = graphs.value_of(weight_of(node)).shape[-1]
    uneven = isinstance(width, int) and width % quantizer.group
    return f", as groups of {quantizer.group} do not divide its rows" if uneven else ""


def _weight_type(weight: Node) -> str:
    arguments = graphs.arguments_of(weight)
    if name_of(weight) == INT4 or arguments.get("quant_max") == 7:
        return "int4"
    return str(arguments.get("dtype", arguments.get("input_dtype"))).removeprefix("torch.")
