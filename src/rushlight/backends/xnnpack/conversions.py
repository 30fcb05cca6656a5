"""What a program's quantizing and dequantizing nodes stand for, in XNNPACK's terms."""

from typing import Any

import torch
from torch.fx import Node

from rushlight.backends.partitioning import need
from rushlight.backends.xnnpack.builder import Operand, constant
from rushlight.backends.xnnpack.quantization import Blocks, unpacked
from rushlight.exir import graphs
from rushlight.exir.conversions import (
    DEQUANTIZE,
    INT4,
    QUANTIZE,
    name_of,
    scheme_of,
    schemes_reading,
)
from rushlight.exir.external_tags import delegate_tag
from rushlight.formats.xnnpack.graph import PerTensor


def stored_as(node: Node) -> PerTensor | None:
    """The parameters of an int8 tensor, if what writes it and what reads it all agree."""
    written = [scheme_of(node)] if node.target is QUANTIZE else []
    found = {(each.scale, each.zero) for each in written + schemes_reading(node)}
    is_int8 = getattr(node.meta.get("val"), "dtype", None) == torch.int8
    return PerTensor(*found.pop()) if is_int8 and len(found) == 1 else None


def quantized_constant(node: Node, constants: dict[Node, torch.Tensor]) -> Operand:
    """What a dequantizing node gives, with its elements still integers."""
    need(all(each in constants for each in node.all_input_nodes), "its parameters vary")
    given: Any = torch.fx.map_arg(graphs.arguments_of(node), lambda n: constants[n].detach())
    tag = delegate_tag(node.all_input_nodes[0])
    if name_of(node) == INT4:
        return constant(unpacked(given["packed"]), Blocks(given["scales"].float(), True), tag)
    data, scales = given["input"], given.get("scales", given.get("scale"))
    zeros = given.get("zero_points", given.get("zero_point"))
    if node.target is DEQUANTIZE and data.dtype == torch.int8:
        return constant(data, PerTensor(scales, zeros), tag)
    need(zeros is None or not torch.as_tensor(zeros).any(), "its weights are not symmetric")
    scales = torch.as_tensor(scales).float().reshape(_grid(data.shape, given))
    if data.dtype == torch.int32:  # a bias, which its layer rounds again
        need(data.dim() == 1, "it has 32-bit weights")
        return constant(data * scales, tag=tag)
    need(data.dtype == torch.int8, f"its weights are {data.dtype}")
    least, greatest = given["quant_min"] or -128, given["quant_max"] or 127
    return constant(data, Blocks(scales, least >= -8 and greatest <= 7), tag)


def _grid(shape: torch.Size, given: dict[str, Any]) -> list[int]:
    """How many scales lie along each axis."""
    if "block_size" in given:
        return [size // block for size, block in zip(shape, given["block_size"], strict=True)]
    if "group_size" in given:
        return [*shape[:-1], -1]
    need("axis" in given or "scale" in given, "its scales go by token")
    axis = given["axis"] % len(shape) if "axis" in given else None
    return [size if dim == axis else 1 for dim, size in enumerate(shape)]
