"""Recognises the quantizing and dequantizing operators of PT2E and torchao."""

import operator
from typing import NamedTuple

import torch
import torch.ao.quantization.fx._decomposed  # defines `quantized_decomposed`
from torch.fx import Node

from rushlight.exir import graphs

QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default
DEQUANTIZE_CHANNELS = torch.ops.quantized_decomposed.dequantize_per_channel.default
INT4 = "rushlight::dequantize_int4"
_CHOOSERS = {
    "quantized_decomposed::choose_qparams.tensor",
    "quantized_decomposed::choose_qparams_per_token_asymmetric",
    "torchao::choose_qparams_affine",
}


def name_of(node: Node) -> str:
    """By name, an operator need not be declared until a model uses it."""
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""


def is_conversion(node: Node) -> bool:
    return getattr(node.target, "namespace", None) in graphs.QUANTIZED_LIBRARIES


def dequantizes(node: Node) -> bool:
    return is_conversion(node) and "::dequantize_" in name_of(node)


def affine_operators() -> list[torch._ops.OpOverload]:
    """torchao's conversions, if it is loaded. They would be decomposed into plain arithmetic."""
    names = ("choose_qparams_affine", "quantize_affine", "dequantize_affine")
    library = torch.ops.torchao
    return [getattr(library, name).default for name in names if hasattr(library, name)]


class Scheme(NamedTuple):
    """How a whole tensor's integers stand for real numbers."""

    scale: float
    zero: int
    least: int
    greatest: int
    dtype: torch.dtype


def scheme_of(node: Node) -> Scheme:
    """For a `QUANTIZE` or a `DEQUANTIZE`."""
    return Scheme(*list(graphs.arguments_of(node).values())[1:6])


def schemes_reading(node: Node) -> list[Scheme]:
    return [scheme_of(user) for user in node.users if user.target is DEQUANTIZE]


def copy_for_readers(chain: list[Node], readers: list[Node]) -> None:
    """Give each reader of the chain's last node a chain of its own, to take into its delegate."""
    for reader in readers:
        copies: dict[Node, Node] = {}
        with reader.graph.inserting_before(reader):
            for each in chain:
                copies[each] = reader.graph.node_copy(each, lambda n: copies.get(n, n))  # noqa: B023
        reader.replace_input_with(chain[-1], copies[chain[-1]])


def dynamic_chain(node: Node) -> list[Node]:
    """The nodes, ending at this one, that round rows to int8 with ranges chosen as they run."""
    if not dequantizes(node) or len(node.all_input_nodes) != 3:
        return []
    stored, *parts = node.all_input_nodes
    if any(part.target is not operator.getitem for part in parts):
        return []
    chooser = parts[0].all_input_nodes[0]
    if name_of(chooser) not in _CHOOSERS or stored.meta["val"].dtype != torch.int8:
        return []
    options = graphs.arguments_of(chooser)
    whole_type = options.get("quant_max") in (None, 127)
    by_rows = all(size == 1 for size in options.get("block_size", [])[:-1])
    one_range = "block_size" not in options or options["block_size"][-1] == _width(stored)
    same = stored.all_input_nodes == [chooser.args[0], *parts]
    return [chooser, *parts, stored, node] if whole_type and by_rows and one_range and same else []


def _width(node: Node) -> int | None:
    size = node.meta["val"].shape[-1]
    return size if isinstance(size, int) else None
