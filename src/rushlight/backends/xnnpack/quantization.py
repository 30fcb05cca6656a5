"""How a value's integers stand for real numbers, and how constants of each kind are stored."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from rushlight.exir import borrowing
from rushlight.formats.xnnpack import graph
from rushlight.formats.xnnpack.graph import Datatype, PerTensor, PerTokenDynamic


class Blocks(NamedTuple):
    """Symmetric weights. `scales` has their rank, and an element for each block."""

    scales: torch.Tensor
    four_bits: bool = False


class Channels(NamedTuple):
    """A layer's weights or bias. `scales` is [outputs], or [outputs, groups] with four bits."""

    scales: torch.Tensor
    axis: int = 0
    four_bits: bool = False


type Quantization = PerTensor | PerTokenDynamic | Blocks | Channels


def unpacked(packed: torch.Tensor) -> torch.Tensor:
    """Each byte holds two values plus 8, the even column in its low half."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).view(torch.int8) - 8


def bytes_of(data: torch.Tensor, quantization: Quantization | None = None) -> bytes:
    if isinstance(quantization, Channels) and quantization.four_bits:
        halves = (data + 8).to(torch.uint8)
        data = halves[:, ::2] | halves[:, 1::2] << 4
    return bytes(borrowing.bytes_of(data))


def described(
    quantization: Quantization, data: torch.Tensor | None, store: Callable[[bytes], int]
) -> tuple[Datatype, graph.Parameters]:
    """A value's type and parameters. `store` gives the index of a new constant."""
    if isinstance(quantization, PerTensor):
        return Datatype.qint8, quantization
    if isinstance(quantization, PerTokenDynamic):
        return Datatype.qdint8, quantization
    assert isinstance(quantization, Channels) and data is not None
    scales, axis, four_bits = quantization
    if scales.dim() == 2:
        index, group = store(bytes_of(scales.bfloat16())), data.shape[1] // scales.shape[1]
        return Datatype.qbint4, graph.PerChannelGroup([], axis, group, index, scales.numel())
    parameters = graph.PerChannel([], axis, store(bytes_of(scales.float())), scales.numel())
    if data.dtype == torch.int32:
        return Datatype.qcint32, parameters
    return Datatype.qcint4 if four_bits else Datatype.qcint8, parameters
