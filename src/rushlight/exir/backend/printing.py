"""A graph as text, with the graph of each delegate in its place."""

from textwrap import indent

from torch.fx import GraphModule

from rushlight.exir.delegates import get_lowered_submodules


def format_delegated_graph(graph_module: GraphModule) -> str:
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
