"""Chooses the nodes that XNNPACK takes, and groups them into as few calls as it can."""

import logging
import operator
from collections.abc import Callable, Collection
from enum import Enum

from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.backends.partitioning import Constants, fixed_nodes, stages_of
from rushlight.backends.xnnpack.backend import fusions_of, objection
from rushlight.backends.xnnpack.fusions import Fusion
from rushlight.backends.xnnpack.preparation import prepared
from rushlight.backends.xnnpack.rules import RULES
from rushlight.errors import InputError
from rushlight.exir import graphs
from rushlight.exir.backend import DelegationSpec, Partitioner, PartitionResult
from rushlight.exir.backend.lowering import tagged_as
from rushlight.exir.conversions import DEQUANTIZE, INT4, QUANTIZE, affine_operators, name_of
from rushlight.exir.traits import RESHAPES
from rushlight.formats.xnnpack import BACKEND_ID

_log = logging.getLogger(__name__)


class ConfigPrecisionType(Enum):
    FP32 = 1
    """Floats, of 32 or 16 bits."""
    STATIC_QUANT = 2
    DYNAMIC_QUANT = 3


class XnnpackPartitioner(Partitioner):
    """Delegates all that XNNPACK computes as PyTorch does.

    `configs` limits it to some ATen operators, and `config_precisions` to some kinds of layer.
    `per_op_mode` gives each operator a call of its own. `verbose` logs why each other node stays.
    """

    def __init__(
        self,
        configs: Collection[OpOverload] | None = None,
        config_precisions: ConfigPrecisionType | Collection[ConfigPrecisionType] | None = None,
        per_op_mode: bool = False,
        verbose: bool = False,
    ) -> None:
        super().__init__()
        if unknown := [each for each in configs or () if each not in RULES]:
            raise InputError(f"configs takes ATen operators that XNNPACK has, not {unknown}")
        if isinstance(config_precisions, ConfigPrecisionType):
            config_precisions = [config_precisions]
        self._precisions = set(config_precisions or ConfigPrecisionType)
        if unknown_precisions := self._precisions - set(ConfigPrecisionType):
            raise InputError(f"expected Rushlight's ConfigPrecisionType, got {unknown_precisions}")
        self._operators = set(configs or RULES)
        self.per_op_mode = per_op_mode
        self._level = logging.WARNING if verbose else logging.DEBUG

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        return prepared(exported_program)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool]]:
        constants = graphs.constants_of(ep)
        whole = [each for each in self._operators if RULES[each].whole]
        affine = affine_operators()
        return whole + affine, lambda node: node.target in affine or not objection(node, constants)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        constants, order = graphs.constants_of(exported_program), list(exported_program.graph.nodes)
        found, reasons = fusions_of(exported_program.graph, constants)
        fusions = {node: fusion for node, fusion in found.items() if self._wants(fusion)}
        graphs.refuse_nodes(
            "ExecuTorch can run int4 weights only in XNNPACK, which needs Int4Quantizer's "
            "for_delegate=True, and cannot take these:",
            (
                (reasons.get(node, "no delegated linear layer has them to itself"), node)
                for node in order
                if name_of(node) == INT4 and node not in fusions
            ),
        )
        supported, fixed = set[Node](), fixed_nodes(exported_program)
        for node in (node for node in order if node.op == "call_function"):
            if node in fusions:
                supported.add(node)
            elif node.target is operator.getitem:
                supported.update([node] if node.all_input_nodes[0] in supported else [])
            elif reason := self._objection(node, constants):
                why = reasons.get(node, reason)
                _log.log(self._level, "%s %r stays: %s", node.target, graphs.place(node), why)
            else:
                supported.add(node)
        groups = (
            _alone(order, supported, fixed) if self.per_op_mode else stages_of(order, supported)
        )
        groups |= {node: groups[fusion.main] for node, fusion in fusions.items()}
        tags = {node: f"xnnpack{number}" for node, number in _worth_a_call(groups, fixed).items()}
        return tagged_as(exported_program, tags, DelegationSpec(BACKEND_ID, []))

    def _wants(self, fusion: Fusion) -> bool:
        kinds = ConfigPrecisionType
        precision = kinds.STATIC_QUANT if fusion.result else kinds.DYNAMIC_QUANT
        return precision in self._precisions and fusion.main.target in self._operators

    def _objection(self, node: Node, constants: Constants) -> str | None:
        if node.target in RULES and node.target not in self._operators:
            return "it is not among the configs"
        converts = node.target in (QUANTIZE, DEQUANTIZE)
        precision = ConfigPrecisionType.STATIC_QUANT if converts else ConfigPrecisionType.FP32
        if precision not in self._precisions:
            return f"{precision.name} is not among the precisions"
        return objection(node, constants)


def _alone(order: list[Node], supported: set[Node], fixed: set[Node]) -> dict[Node, int]:
    """A number for each node, shared only with its items and the preparation of its weights."""
    numbers = {node: number for number, node in enumerate(order) if node in supported}
    for node in reversed(numbers):
        if node.target is not operator.getitem and node in fixed and len(node.users) == 1:
            numbers[node] = numbers.get(next(iter(node.users)), numbers[node])
    for node in numbers:
        if node.target is operator.getitem:
            numbers[node] = numbers[node.all_input_nodes[0]]
    return numbers


def _worth_a_call(groups: dict[Node, int], fixed: set[Node]) -> dict[Node, int]:
    """Without the views at a group's edges, which XNNPACK would copy, and groups with no input."""
    kept = dict(groups)

    def drop_free(nodes: list[Node], neighbours: Callable[[Node], Collection[Node]]) -> None:
        for node in nodes:
            if node.target in RESHAPES and all(kept.get(n) != kept[node] for n in neighbours(node)):
                del kept[node]

    drop_free([node for node in kept if node not in fixed], lambda node: node.all_input_nodes)
    drop_free(list(reversed(kept)), lambda node: node.users)
    working = {number for node, number in kept.items() if node not in fixed}
    return {node: number for node, number in kept.items() if number in working}
