"""Runs the rules: over a partition to write its payload, or over one node to try it out."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from rushlight.backends.partitioning import Constants, Declined, constants_of, need
from rushlight.backends.xnnpack.builder import Builder, Operand, constant, operand
from rushlight.backends.xnnpack.rules import RULES
from rushlight.exir import graphs
from rushlight.exir.backend import BackendDetails, CompileSpec, PreprocessResult
from rushlight.formats import NamedDataStore
from rushlight.formats.xnnpack.graph import EXTERNAL_INPUT


def objection(node: Node, constants: Constants) -> str | None:
    """Why XNNPACK cannot take a node, if it cannot."""
    builder = Builder()
    try:
        results = _write(builder, node, lambda source: _given(source, constants))
        for result in results if isinstance(results, list) else [results]:
            need(result.rank > 0, "its result is a scalar")
            builder.id_of(result)
    except Declined as declined:
        return str(declined)
    return None


def _given(node: Node, constants: Constants) -> Any:
    """What a rule receives for a node that is outside the partition."""
    if node in constants:
        return constant(constants[node])
    value = node.meta.get("val")
    return operand(value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _write(builder: Builder, node: Node, lookup: Callable[[Node], Any]) -> Any:
    need(node.target in RULES, "XNNPACK has no such operator")
    builder.result, builder.debug_handle = node.meta["val"], node.meta.get("debug_handle", 0)
    first = pytree.tree_leaves(builder.result)[0]
    for source in (node, *node.all_input_nodes):
        need(not free_unbacked_symbols(source.meta.get("val")), "a size depends on data")
    for given in graphs.value_of(node.all_input_nodes):
        need(getattr(given, "dtype", first.dtype) == first.dtype, "its tensors' types differ")
    arguments = map_arg(list(graphs.arguments_of(node).values()), lookup)
    results = RULES[node.target].write(builder, *arguments)
    if isinstance(results, list):
        for user in node.users:
            taken = user.target is operator.getitem and user.args[1] in range(len(results))
            need(taken, "XNNPACK gives only its first result")
    return results


class XnnpackBackend(BackendDetails):
    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        builder, constants = Builder(), constants_of(edge_program)
        inputs, results = graphs.user_inputs(edge_program), graphs.results(edge_program.graph)
        calls = [node for node in edge_program.graph.nodes if node.op == "call_function"]
        # A whole program can be lowered without asking the partitioner.
        graphs.refuse_nodes(
            "XNNPACK cannot run these operators:",
            (
                (f"{node.target} ({reason})", node)
                for node in calls
                if node.target is not operator.getitem and (reason := objection(node, constants))
            ),
        )
        held: dict[Node, Any] = {}

        def lookup(node: Node) -> Any:
            if node not in held:
                held[node] = _given(node, constants)
                if node in positions and isinstance(held[node], Operand):
                    held[node].value.external = positions[node], EXTERNAL_INPUT
            return held[node]

        positions = {node: position for position, node in enumerate(inputs)}
        for node in calls:
            if node.target is operator.getitem:
                held[node] = held[node.all_input_nodes[0]][node.args[1]]
            else:
                held[node] = _write(builder, node, lookup)
            for each in held[node] if isinstance(held[node], list) else [held[node]]:
                each.value.shared |= len(node.users) > 1
        for position, node in enumerate(results, len(inputs)):
            builder.result = node.meta["val"]
            builder.give(lookup(node), position)
        store = NamedDataStore()
        payload = builder.finish(len(inputs) + len(results), store)
        return PreprocessResult(payload, data_store_output=store.get_named_data_store_output())
