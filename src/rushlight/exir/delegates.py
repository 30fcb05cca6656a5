"""The delegates that a program calls: their modules, their data, and what NPU backends noted."""

from collections.abc import Iterable, Iterator
from textwrap import indent
from typing import Any

from torch._higher_order_ops.executorch_call_delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rushlight.exir import graphs
from rushlight.formats import NamedDataStore, NamedDataStoreOutput
from rushlight.formats.delegation import Delegation

PARTITION = "rushlight_partition"
"""The key of a `Partition` in a lowered module's `meta`."""
FALLBACK = "rushlight_fallback"
"""The key of a `Fallback` in a node's `meta`."""


def called_by(node: Node) -> Any:
    """The `LoweredBackendModule` that a node calls, if it calls one."""
    is_delegate = node.target is executorch_call_delegate
    return graphs.attribute_of(node.all_input_nodes[0]) if is_delegate else None


def get_lowered_submodules(graph_module: GraphModule) -> list[tuple[str, Any, Node]]:
    """The name, module and call of each delegate in a graph."""
    calls = [node for node in graph_module.graph.nodes if node.target is executorch_call_delegate]
    return [(call.args[0].target, graphs.attribute_of(call.args[0]), call) for call in calls]


def lowered_modules_of(programs: Iterable[ExportedProgram]) -> Iterator[Any]:
    """The programs' `LoweredBackendModule`s, including those inside other delegates."""
    pending = list(programs)
    for program in pending:
        for _, lowered, _ in get_lowered_submodules(program.graph_module):
            yield lowered
            if lowered.original_module is not None:
                pending.append(lowered.original_module)


def named_data_of(programs: Iterable[ExportedProgram]) -> NamedDataStoreOutput:
    """What the programs' delegates store by key."""
    store = NamedDataStore()
    for lowered in lowered_modules_of(programs):
        if lowered.named_data_store_output is not None:
            store.merge_named_data_store(lowered.named_data_store_output)
    return store.get_named_data_store_output()


def delegation_of(program: ExportedProgram) -> Delegation | None:
    modules = (lowered for _, lowered, _ in get_lowered_submodules(program.graph_module))
    partitions = [lowered.meta[PARTITION] for lowered in modules if lowered.meta.get(PARTITION)]
    fallbacks = [node.meta[FALLBACK] for node in program.graph.nodes if FALLBACK in node.meta]
    return Delegation(partitions, fallbacks) if partitions or fallbacks else None


def format_delegated_graph(graph_module: GraphModule) -> str:
    """A graph as text, with the graph of each delegate in its place."""
    delegates = {call.args[0]: lowered for _, lowered, call in get_lowered_submodules(graph_module)}
    text = ""
    for node in graph_module.graph.nodes:
        text += f"{node.format_node()}\n"
        if lowered := delegates.get(node):
            text += f"  backend_id: {lowered.backend_id}\n"
            if original := lowered.original_module:
                text += indent(f"lowered {format_delegated_graph(original.graph_module)}", "  ")
    return f"graph():\n{indent(text, '  ')}"


def print_delegated_graph(graph_module: GraphModule) -> None:
    print(format_delegated_graph(graph_module))
