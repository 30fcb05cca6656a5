"""Operators that draw at random, and layers that were left in training mode."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Node

from rushlight.errors import ExportError
from rushlight.exir import graphs

_MODES = "train", "training", "use_input_stats"
_RATES = "p", "dropout", "dropout_p"


def is_random(node: Node) -> bool:
    """Dropout, attention and recurrent layers have the tag even when they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = graphs.arguments_of(node)
    has_switch = any(name in arguments for name in (*_MODES, "dropout_p"))
    return not has_switch or _is_training(arguments)


def random_nodes(program: ExportedProgram) -> list[Node]:
    return list(filter(is_random, graphs.all_nodes(program.graph)))


def training_nodes(program: ExportedProgram) -> list[Node]:
    """The operators that are told to drop values at random, or to keep learning statistics."""
    return [
        node
        for node in graphs.all_nodes(program.graph)
        if isinstance(node.target, OpOverload)
        and node.target.namespace == "aten"
        and _is_training(graphs.arguments_of(node))
    ]


def refuse_training_mode(nodes: list[Node]) -> None:
    layers = {f"{node.target._opname} {graphs.place(node)}": None for node in nodes}  # type: ignore[union-attr]
    if layers:
        first, *others = layers
        more = f" and {len(others)} more" if others else ""
        raise in_training_mode(first + more)


def in_training_mode(sign: str) -> ExportError:
    return ExportError(
        f"The model is in training mode ({sign}). Call model.eval() before exporting, "
        "and give functional calls such as F.dropout the argument training=self.training."
    )


def _is_training(arguments: dict[str, Any]) -> bool:
    if arguments.get("dropout_p"):
        return True
    if not any(arguments.get(name) for name in _MODES):
        return False
    if "lower" in arguments:  # RReLU draws its slope from a range.
        return bool(arguments["lower"] != arguments["upper"])
    return any(arguments.get(name) for name in (*_RATES, "running_mean"))
