"""What partitioners share: declining a node with a reason, and grouping the rest into calls."""

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.exir import graphs

Constants = dict[Node, torch.Tensor]


class Declined(Exception):
    """The backend cannot compute this as PyTorch does."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def fixed_nodes(program: ExportedProgram) -> set[Node]:
    """Constants, and what is computed from them alone."""
    fixed = set(graphs.constants_of(program))
    for node in program.graph.nodes:
        pure = node.op == "call_function" and not node.is_impure()
        if pure and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    return fixed


def stages_of(order: list[Node], supported: set[Node]) -> dict[Node, int]:
    """Number the supported nodes by how many calls must follow theirs.

    No path leaves a stage and comes back, so each can be one call. Everything runs as late as it
    can, which keeps the preparation of a weight beside its layer.
    """
    stages: dict[Node, int] = {}
    for node in reversed(order):
        stages[node] = max(
            (stages[user] + (user in supported and node not in supported) for user in node.users),
            default=0,
        )
        if node in supported:  # a list's items stay with it
            stages.update({u: stages[node] for u in node.users if u.target is operator.getitem})
    return {node: stages[node] for node in order if node in supported}
