"""Moving a group of nodes into a submodule."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.passes.utils.fuser_utils import validate_partition

from rushlight.errors import ExportError
from rushlight.exir import graphs


def create_submodule_from_nodes(
    gm: GraphModule, node_list: Sequence[Node], tag: str, skip_legalize_graph: bool = False
) -> tuple[GraphModule, Node]:
    """Replace the nodes with a call to a new submodule, in place, and return both.

    `skip_legalize_graph` has no effect: the graph is always left in order.
    """
    chosen = set(node_list)
    nodes = [node for node in gm.graph.nodes if node in chosen]
    if not nodes or len(nodes) < len(chosen) or {n.op for n in nodes} & {"placeholder", "output"}:
        raise ExportError(f"{tag!r} must hold nodes of this graph, and not its inputs or output.")
    if not validate_partition(nodes):
        raise ExportError(_cycle_message(tag))
    submodule, call = extract(gm, nodes, f"fused_{tag}")
    restore_order(gm.graph)
    gm.recompile()
    return submodule, call


def extract(module: GraphModule, nodes: list[Node], name: str) -> tuple[GraphModule, Node]:
    """Move nodes, given in order, to a submodule. The graph then needs `restore_order`."""
    graph, inner, inside = module.graph, Graph(), set(nodes)
    inputs = list({s: None for node in nodes for s in node.all_input_nodes if s not in inside})
    copies = {}
    for source in inputs:
        copies[source] = placeholder = inner.placeholder(source.name)
        placeholder.target = placeholder.name
        placeholder.meta = dict(source.meta)
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)

    with graph.inserting_after(nodes[-1]):
        call = graph.create_node("call_module", name, tuple(inputs))
    outputs: list[Node] = []

    def expose(value: Node) -> Node:
        with graph.inserting_after(call):
            item = graph.call_function(operator.getitem, (call, len(outputs)))
        item.meta = graphs.origin(value) | {"val": value.meta.get("val")}
        outputs.append(value)
        return item

    for node in nodes:
        if outside := [user for user in node.users if user not in inside]:
            if isinstance(node.meta.get("val"), list | tuple):
                _redirect_list(node, outside, [expose(item) for item in _items(copies[node])])
            else:
                item = expose(copies[node])
                for user in outside:
                    user.replace_input_with(node, item)
    inner.output(outputs)
    call.meta = graphs.origin(nodes[-1]) | {"val": [node.meta.get("val") for node in outputs]}

    submodule = GraphModule(module, inner)
    module.add_submodule(name, submodule)
    for node in reversed(nodes):
        graph.erase_node(node)
    return submodule, call


def _items(node: Node) -> list[Node]:
    items = []
    for index, value in enumerate(node.meta["val"]):
        items.append(node.graph.call_function(operator.getitem, (node, index)))
        items[-1].meta = graphs.origin(node) | {"val": value}
    return items


def _redirect_list(node: Node, users: list[Node], items: list[Node]) -> None:
    for user in users:
        if user.target is operator.getitem:
            index: Any = user.args[1]
            graphs.replace(user, items[index])
        else:
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda source: items if source is node else source
            )


def restore_order(graph: Graph) -> None:
    """Move each node that is used too early to just ahead of its first user."""
    placed: set[Node] = set()
    for root in list(graph.nodes):
        path = {} if root in placed else {root: iter(root.all_input_nodes)}
        while path:
            node = next(reversed(path))
            source = next((n for n in path[node] if n not in placed), None)
            if source in path:
                raise ExportError(
                    _cycle_message(next(n.name for n in path if n.op == "call_module"))
                )
            if source is not None:
                path[source] = iter(source.all_input_nodes)
                continue
            del path[node]
            placed.add(node)
            if node is not root:
                root.prepend(node)


def _cycle_message(name: str) -> str:
    return f"The nodes of {name!r} cannot be one call: a value leaves them and then comes back."
