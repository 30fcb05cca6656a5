"""Which tensors static quantization stores as integers, and which of them share a range."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from rushlight.exir.traits import CLAMPS, SELECTING
from rushlight.quantization.layers import BATCH_NORMS, RESCALING, SUMS, operands_of

# A node's result, or an operand as one node reads it.
Place = Node | tuple[Node, Node]

_SHARES = "rushlight_shares_range"


def shares_range(node: Node) -> bool:
    """Whether `shared_places` gave the node the range of its operands."""
    return node.meta.get(_SHARES, False)


def integer_places(
    graph: Graph, layers: set[Node], allowed: Callable[[Node], bool], closed: bool
) -> list[list[Place]]:
    """The places to quantize, in groups that share a range.

    If `closed`, every integer operator also has an integer result, as delegates need. Otherwise a
    value is rounded only where it would be stored on its way to another layer.
    """
    return shared_places(graph, layers, _integer_nodes(graph, layers, allowed, closed), closed)


def _selected(node: Node) -> list[Node]:
    return operands_of(node) if node.target in SELECTING else []


def shared_places(
    graph: Graph,
    layers: set[Node],
    integer: set[Node],
    closed: bool,
    sharers: Callable[[Node], list[Node]] = _selected,
) -> list[list[Place]]:
    """As `integer_places`, for given nodes. `sharers` gives the sources whose range a node has."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    places: list[tuple[Place, Node]] = []
    shared: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while node in shared:
            node = shared[node]
        return node

    def is_finished_by(source: Node, node: Node) -> bool:
        """Whether the node runs as the last part of its source's kernel."""
        if source not in integer or len(source.users) > 1 or node not in integer:
            return False
        if node.target in CLAMPS or _is_batch_norm(node):
            return source in layers or source.target in SUMS or _is_batch_norm(source)
        latest = max(operands_of(node), key=order.__getitem__)
        return not closed and node.target in SUMS and source is latest and source in layers

    for node in filter(integer.__contains__, graph.nodes):
        whole = node in layers or node.target in BATCH_NORMS
        sources = operands_of(node)[:1] if whole else operands_of(node)
        places += [((each, node), each) for each in sources if not is_finished_by(each, node)]
        is_list = isinstance(node.meta.get("val"), list | tuple)
        if closed and not is_list and not any(is_finished_by(node, user) for user in node.users):
            places.append((node, node))
        for source in sharers(node):
            node.meta[_SHARES] = True
            if root(source) is not root(node):
                shared[root(node)] = root(source)

    groups: dict[Node, list[Place]] = {}
    for place, tensor in places:
        groups.setdefault(root(tensor), []).append(place)
    return list(groups.values())


def _integer_nodes(
    graph: Graph, layers: set[Node], allowed: Callable[[Node], bool], closed: bool
) -> set[Node]:
    """The layers, and the simple operators that lie between them."""
    reached: dict[Node, None] = {}
    for node in graph.nodes:
        if node in layers or (_follows(node, reached) and allowed(node)):
            reached[node] = None
    integer: set[Node] = set()
    for node in reversed(reached):
        computes = closed and node.target not in SELECTING
        if node in layers or computes or not integer.isdisjoint(node.users):
            integer.add(node)
    return integer


def _follows(node: Node, reached: dict[Node, None]) -> bool:
    if _is_batch_norm(node):
        return node.args[0] in reached and len(operands_of(node)[0].users) == 1
    if node.target not in RESCALING and node.target not in SELECTING:
        return False
    if node.target in SUMS and (node.kwargs or not all(_is_tensor(each) for each in node.args)):
        return False
    is_float = getattr(node.meta.get("val"), "dtype", None) == torch.float32
    return is_float and all(each in reached for each in operands_of(node))


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and torch.is_tensor(argument.meta.get("val"))


def _is_batch_norm(node: Node) -> bool:
    """One that is still learning is folded into its convolution after training."""
    return node.target is torch.ops.aten.batch_norm.default and bool(node.args[5])
