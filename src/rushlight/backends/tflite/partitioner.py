"""Chooses what an NPU takes, and notes the reason for every operator that it leaves.

A partition's edges are int8, so nodes that pass floats to each other go or stay together.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.backends.partitioning import fixed_nodes, stages_of
from rushlight.backends.tflite import counting
from rushlight.backends.tflite.converter import (
    EdgeProgramToIRConverter,
    Region,
    refuse_dynamic_shapes,
)
from rushlight.backends.tflite.graph import Operator
from rushlight.backends.tflite.rules import RULES, WHOLE
from rushlight.backends.tflite.walk import Walk
from rushlight.errors import UnsupportedError
from rushlight.exir import graphs
from rushlight.exir.backend import (
    DelegationSpec,
    Partitioner,
    PartitionResult,
    executorch_call_delegate,
)
from rushlight.exir.backend.lowering import tagged_as
from rushlight.exir.conversions import DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE, copy_for_readers
from rushlight.exir.delegates import FALLBACK
from rushlight.exir.traits import FREE_IN_TFLITE
from rushlight.formats.delegation import Fallback

Reasons = dict[Node, str]

_WORKING = RULES.keys() - FREE_IN_TFLITE


class NpuPartitioner(Partitioner):
    converter: EdgeProgramToIRConverter

    def __init__(self, target: str, delegation: DelegationSpec, allow_fallback: bool) -> None:
        super().__init__()
        self.target, self.delegation_spec = target, delegation
        self.allow_fallback = allow_fallback

    def check_model(self, program: ExportedProgram) -> None:
        refuse_dynamic_shapes(program, self.target)

    def check(self, written: Operator) -> None:
        """Raise `Declined` for a TFLite operator that the NPU is known to lack."""

    @abstractmethod
    def rejections(self, model: bytes) -> dict[str, str]:
        """What the vendor's compiler leaves of a TFLite file: reasons by the name of the node."""

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Give each reader its own `dequantize`, so one left on the CPU holds back no other."""
        program = graphs.copy_program(exported_program)
        for node in list(program.graph.nodes):
            if node.target in (DEQUANTIZE, DEQUANTIZE_CHANNELS):
                copy_for_readers([node], list(node.users)[1:])
        graphs.finish_editing(program)
        return program

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        return WHOLE, None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        program = exported_program
        self.check_model(program)
        if not {QUANTIZE, DEQUANTIZE, executorch_call_delegate} & {
            node.target for node in program.graph.nodes
        }:
            raise UnsupportedError(
                f"{self.target} runs only int8, but this model's activations are float. Export "
                'with quantize="int8" and calibration data (--quantize int8 --calibration DATA). '
                "If you did, it has no layer that the target takes, outside keep_float."
            )
        reasons = self._objections(program)
        while True:
            groups = _groups(program, reasons)
            rejected = {n: why for nodes in groups for n, why in self._rejected(program, nodes)}
            if not rejected:
                break
            reasons |= rejected
        self._note_fallbacks(program, reasons)
        tags = {node: f"npu{number}" for number, nodes in enumerate(groups) for node in nodes}
        return tagged_as(program, tags, self.delegation_spec)

    def _objections(self, program: ExportedProgram) -> Reasons:
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        return Walk(graphs.constants_of(program), self.check).write_all(calls)

    def _rejected(self, program: ExportedProgram, nodes: list[Node]) -> list[tuple[Node, str]]:
        constants, inside = graphs.constants_of(program), set(nodes)
        sources = {source: None for node in nodes for source in node.all_input_nodes}
        inputs = [node for node in sources if node not in inside and node not in constants]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        model = self.converter.convert_region(Region(inputs, nodes, outputs, constants)).model
        found = self.rejections(model)
        named = [(node, found[node.name]) for node in nodes if node.name in found]
        # A reason that names no node holds for the whole partition.
        return named or [(node, reason) for reason in found.values() for node in nodes]

    def _note_fallbacks(self, program: ExportedProgram, reasons: Reasons) -> None:
        left = [node for node in counting.model_operators(program) if node in reasons]
        if not self.allow_fallback:
            graphs.refuse_nodes(
                f"Fallback is forbidden, but {self.target} would leave these on the CPU:",
                ((f"{counting.name_of(node)} ({reasons[node]})", node) for node in left),
            )
        for node in left:
            name, work = counting.name_of(node), counting.multiply_adds([node])
            node.meta[FALLBACK] = Fallback(name, graphs.module_path(node), reasons[node], work)


def _groups(program: ExportedProgram, reasons: Reasons) -> list[list[Node]]:
    """The nodes of each partition. All other calls are added to `reasons`."""
    order, fixed = list(program.graph.nodes), fixed_nodes(program)
    islands = _islands(order, fixed)
    while True:
        for island in islands:
            if reason := _held_back(island, reasons):
                reasons.update({node: reasons.get(node, reason) for node in island})
        stages = stages_of(order, {n for n in order if n.op == "call_function"} - reasons.keys())
        split = [each for each in islands if len({stages.get(node) for node in each}) > 1]
        if not split:
            break
        reasons.update(dict.fromkeys(split[0], "it passes floats around an operator on the CPU"))
    groups: dict[int, list[Node]] = {}
    for node, stage in stages.items():
        groups.setdefault(stage, []).append(node)
    for stage, nodes in list(groups.items()):
        if not any(n.target in _WORKING for n in set(nodes) - fixed):
            reasons.update(dict.fromkeys(groups.pop(stage), "it has no neighbour on the NPU"))
    return list(groups.values())


def _islands(order: list[Node], fixed: set[Node]) -> list[list[Node]]:
    """The sets of nodes that anything but an int8 activation or a stored constant connects."""

    def binds(node: Node) -> bool:
        if node in fixed:
            return node.op != "placeholder"
        return getattr(node.meta.get("val"), "dtype", None) != torch.int8

    islands, seen = [], set()
    for start in (node for node in order if node not in seen):
        island = [start]
        seen.add(start)
        for node in island:
            near = [*filter(binds, node.all_input_nodes), *(node.users if binds(node) else ())]
            island += (fresh := [each for each in near if each not in seen])
            seen.update(fresh)
        islands.append(island)
    return islands


def _held_back(island: list[Node], reasons: Reasons) -> str | None:
    """Why the island's own nodes stay, if one of them does or it holds an end of the graph."""
    for node in island:
        if node in reasons and node.target in (QUANTIZE, DEQUANTIZE, operator.getitem):
            return reasons[node]
    for node in island:
        if node in reasons:
            return f"it shares floats with {counting.name_of(node)} {graphs.place(node)}"
    if len(island) > 1 and any(node.op != "call_function" for node in island):
        return "its input or its result is not quantized to int8"
    return None
