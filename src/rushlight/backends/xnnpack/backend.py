"""Runs the rules: over a partition to write its payload, or over one node to try it out."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from rushlight.backends.partitioning import Constants, Declined, need
from rushlight.backends.xnnpack.builder import Builder, Operand, constant, operand
from rushlight.backends.xnnpack.conversions import quantized_constant, stored_as
from rushlight.backends.xnnpack.fusions import Fusion, candidate, require_kernels
from rushlight.backends.xnnpack.rules import RULES
from rushlight.exir import graphs
from rushlight.exir.backend import BackendDetails, CompileSpec, PreprocessResult
from rushlight.exir.conversions import DEQUANTIZE, QUANTIZE, dequantizes, dynamic_chain, scheme_of
from rushlight.exir.external_tags import delegate_tag
from rushlight.formats import NamedDataStore
from rushlight.formats.xnnpack.graph import EXTERNAL_INPUT


def objection(node: Node, constants: Constants) -> str | None:
    """Why XNNPACK cannot take a node on its own, if it cannot."""
    builder = Builder()
    try:
        results = _write(builder, node, lambda source: _given(source, constants))
        for result in results if isinstance(results, list) else [results]:
            need(result.rank > 0, "its result is a scalar")
            builder.id_of(result)
    except Declined as declined:
        return str(declined)
    return None


def fusions_of(graph: Graph, constants: Constants) -> tuple[dict[Node, Fusion], dict[Node, str]]:
    """By member, the fusions that XNNPACK can take, and its reasons against the others."""
    fusions: dict[Node, Fusion] = {}
    reasons: dict[Node, str] = {}
    for node in graph.nodes:
        if node in fusions or not (fusion := candidate(node)):
            continue
        writer, members = _Writer(constants), dict.fromkeys(fusion.members, fusion)
        try:
            need(fusions.keys().isdisjoint(members), "it is part of another operator")
            for member in members:
                writer.write(member, fusion)
            result = writer.lookup(fusion.members[-1])
            need(isinstance(result, Operand) and result.rank > 0, "its result is a scalar")
            writer.builder.id_of(result)
            require_kernels(writer.builder, fusion)
            fusions |= members
        except Declined as declined:
            reasons |= dict.fromkeys(members, str(declined))
    return fusions, reasons


def _given(node: Node, constants: Constants) -> Any:
    """What a rule receives for a node that is outside the partition."""
    if node in constants:
        return constant(constants[node], tag=delegate_tag(node))
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return value
    return operand(value.shape, value.dtype, None, stored_as(node))


def _stored(node: Node, lookup: Callable[[Node], Any]) -> Operand:
    """The integers that a dequantizing node reads."""
    need(node.target is DEQUANTIZE, "its parameters are not fixed for the whole tensor")
    need(stored_as(node.all_input_nodes[0]), "its operand is not int8 with a single range")
    return lookup(node.all_input_nodes[0])


def _convert(builder: Builder, node: Node, x: Operand) -> Operand:
    need(x.data is None, "it converts a constant")
    if node.target is DEQUANTIZE:
        need(node.meta["val"].dtype == torch.float32, "its result is not float32")
        return builder.convert(x, None)
    scheme = scheme_of(node)
    whole_type = (scheme.least, scheme.greatest) == (-128, 127)
    need(stored_as(node) and whole_type, "its result is not int8 with a single, full range")
    return builder.convert(x, stored_as(node))


def _write(builder: Builder, node: Node, lookup: Callable[[Node], Any]) -> Any:
    converts = node.target in (QUANTIZE, DEQUANTIZE)
    need(converts or node.target in RULES, "XNNPACK has no such operator")
    builder.result, builder.debug_handle = node.meta["val"], node.meta.get("debug_handle", 0)
    first = pytree.tree_leaves(builder.result)[0]
    for source in (node, *node.all_input_nodes):
        need(not free_unbacked_symbols(source.meta.get("val")), "a size depends on data")
    if converts:
        x = _stored(node, lookup) if dequantizes(node) else lookup(node.all_input_nodes[0])
        return _convert(builder, node, x)
    need(first.dtype.is_floating_point, f"it has a tensor of type {first.dtype}")
    for given in graphs.value_of(node.all_input_nodes):
        need(getattr(given, "dtype", first.dtype) == first.dtype, "its tensors' types differ")
    arguments = map_arg(list(graphs.arguments_of(node).values()), lookup)
    results = RULES[node.target].write(builder, *arguments)
    if isinstance(results, list):
        for user in node.users:
            taken = user.target is operator.getitem and user.args[1] in range(len(results))
            need(taken, "XNNPACK gives only its first result")
    return results


class _Writer:
    """Writes nodes in turn. `positions` has the arguments of the call."""

    def __init__(self, constants: Constants, positions: dict[Node, int] | None = None) -> None:
        self.builder, self._constants, self._positions = Builder(), constants, positions or {}
        self._held: dict[Node, Any] = {}

    def lookup(self, node: Node) -> Any:
        if node not in self._held:
            given = self._held[node] = _given(node, self._constants)
            if node in self._positions and isinstance(given, Operand):
                given.value.external = self._positions[node], EXTERNAL_INPUT
        return self._held[node]

    def write(self, node: Node, fusion: Fusion | None) -> None:
        if fusion and any(node in dynamic_chain(each)[:-1] for each in fusion.members):
            return  # The layer quantizes its own input.
        self.builder.quantization = fusion.result if fusion else None
        if node.target is operator.getitem:
            results = self._held[node.all_input_nodes[0]][node.args[1]]
        elif fusion and dequantizes(node):
            results = self._operand(node)
        else:
            results = _write(self.builder, node, self.lookup)
        self._held[node] = results
        for each in results if isinstance(results, list) else [results]:
            each.value.shared |= len(node.users) > 1

    def _operand(self, node: Node) -> Operand:
        """A fused operator's operand, which is dequantized only in name."""
        need(node.meta["val"].dtype == torch.float32, "its operands are not float32")
        if chain := dynamic_chain(node):
            return self.lookup(chain[0].all_input_nodes[0])
        if node.all_input_nodes[0] in self._constants:
            return quantized_constant(node, self._constants)
        return _stored(node, self.lookup)


class XnnpackBackend(BackendDetails):
    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        constants = graphs.constants_of(edge_program)
        fusions, _ = fusions_of(edge_program.graph, constants)
        inputs, results = graphs.user_inputs(edge_program), graphs.results(edge_program.graph)
        calls = [node for node in edge_program.graph.nodes if node.op == "call_function"]
        # A whole program can be lowered without asking the partitioner.
        graphs.refuse_nodes(
            "XNNPACK cannot run these operators:",
            (
                (f"{node.target} ({reason})", node)
                for node in calls
                if node.target is not operator.getitem
                and node not in fusions
                and (reason := objection(node, constants))
            ),
        )
        writer = _Writer(constants, {node: position for position, node in enumerate(inputs)})
        builder = writer.builder
        for node in calls:
            writer.write(node, fusions.get(node))
        for position, node in enumerate(results, len(inputs)):
            builder.result = node.meta["val"]
            builder.give(writer.lookup(node), position)
        store = NamedDataStore()
        payload = builder.finish(len(inputs) + len(results), store)
        return PreprocessResult(payload, data_store_output=store.get_named_data_store_output())
