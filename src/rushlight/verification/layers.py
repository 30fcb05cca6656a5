"""Finds the first layer at which an exported program departs from PyTorch."""

import copy
import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.exported_program import ModuleCallEntry
from torch.export.graph_signature import OutputKind, OutputSpec
from torch.fx import Node
from torch.utils import _pytree as pytree

from rushlight.exir import agreement, graphs
from rushlight.exir.delegates import called_by
from rushlight.exir.edge import to_edge_program
from rushlight.exir.examples import Example
from rushlight.exir.interpreter import GraphRun
from rushlight.exir.modules.eager import EagerModule
from rushlight.exir.ranges.coverage import alone
from rushlight.exir.runnable import emitted
from rushlight.runtime.model import load_uncached
from rushlight.verification.running import file_run

_TOP = "the model's own forward"
_GROSS = 0.25

Results = dict[str, list[torch.Tensor]]
"""By module path, in the order in which the modules finish."""


def first_departing(
    module: EagerModule | None,
    trace: ExportedProgram,
    lowered: ExportedProgram | None,
    calls: Sequence[Example],
    is_quantized: bool,
) -> str:
    """A layer departs if it gives PyTorch a tensor that the program nowhere computes for it.

    `lowered` is compiled with its layers' results as further results. Without it, the trace is run.
    """
    with suppress(Exception):  # This only adds to the message of an error that is already found.
        reference = to_edge_program(trace)
        traced = _of_graph(reference, calls, compiled=False)
        if module and (path := _first_unmatched(traced, _of_module(module, calls), False)):
            return path
        if lowered and (
            path := _first_unmatched(_of_graph(lowered, calls, True), traced, is_quantized)
        ):
            is_delegated = any(_source(node) is not node for node in lowered.graph.nodes)
            return f"{path}, or one before it in the same delegate" if is_delegated else path
    return _TOP


def _first_unmatched(actual: Results, expected: Results, is_rough: bool) -> str | None:
    for path, tensors in expected.items():
        for tensor in tensors:
            candidates = [each for each in actual.get(path, []) if each.dtype == tensor.dtype]
            if candidates and not any(_matches(each, tensor, is_rough) for each in candidates):
                return path
    return None


def _matches(actual: torch.Tensor, expected: torch.Tensor, is_rough: bool) -> bool:
    if not agreement.is_like(actual, expected):
        return False
    if is_rough and expected.is_floating_point():
        return bool((actual - expected).norm() <= _GROSS * expected.norm())
    # A few elements on the edge of the tolerance are rounding.
    return agreement.departure(actual, expected) <= 1e-4 * expected.numel() ** 0.5


def _of_module(module: EagerModule, calls: Sequence[Example]) -> Results:
    results: Results = {}

    def keep(path: str, inputs: Any, output: Any) -> None:
        given = [each for each in pytree.tree_leaves(inputs) if torch.is_tensor(each)]
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(output)):
            if not any(tensor is each for each in given):
                results.setdefault(path, []).append(tensor.clone())

    with module.running() as run, ExitStack() as hooks:
        for path, layer in list(module.module.named_modules())[1:]:
            hook = layer.register_forward_hook(lambda _, x, y, path=path: keep(path, x, y))
            hooks.enter_context(hook)
        for example in calls:
            results.clear()
            run(example)
    return results


def _of_graph(edge: ExportedProgram, calls: Sequence[Example], compiled: bool) -> Results:
    """What leaves each module, in the last call."""
    program = graphs.copy_program(edge)
    leaving = {node: paths for node in program.graph.nodes if (paths := _modules_left(node))}
    _add_results(program, list(leaving))
    if compiled:
        alone(program)
        method = load_uncached(emitted({"forward": program}).buffer).methods["forward"]
    run = file_run(method, program) if compiled else GraphRun(program)
    values = [run(example) for example in calls][-1][edge.call_spec.out_spec.num_leaves :]
    results: Results = defaultdict(list)
    for paths, value in zip(leaving.values(), values, strict=False):
        for path in paths:
            results[path].append(value)
    return results


def _modules_left(node: Node) -> list[str]:
    """The modules that the node is in and one of its users is not, the innermost first."""
    if node.op != "call_function" or not torch.is_tensor(node.meta.get("val")):
        return []
    inside = set(_modules(node)).intersection(*map(_modules, node.users))
    return [
        path
        for path in reversed(_modules(_source(node)))
        if path not in inside or _source(node) is not node
    ]


def _source(node: Node) -> Node:
    """For a delegate's result, the node that computed it before lowering."""
    if node.target is operator.getitem:
        call, position = node.all_input_nodes[0], node.args[1]
        if original := getattr(called_by(call), "original_module", None):
            return graphs.results(original.graph)[position]  # type: ignore[index]
    return node


def _modules(node: Node) -> list[str]:
    return list(filter(None, graphs.modules_around(node)))


def _add_results(program: ExportedProgram, nodes: list[Node]) -> None:
    program.graph.output_node().args = ((*graphs.results(program.graph), *nodes),)
    added = [OutputSpec(OutputKind.USER_OUTPUT, graphs.signature_argument(n), None) for n in nodes]
    program.graph_signature.output_specs = [*program.graph_signature.output_specs, *added]
    signature = copy.copy(program.module_call_graph[0].signature)
    assert signature is not None
    signature.out_spec = pytree.tree_structure([0] * (signature.out_spec.num_leaves + len(nodes)))
    program._module_call_graph = [ModuleCallEntry("", signature)]
    graphs.finish_editing(program)
