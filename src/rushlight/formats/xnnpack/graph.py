"""The tables of an XNNPACK graph, and of its values."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated

from rushlight.formats.schema import Buffer
from rushlight.formats.tables.declaration import Float32, Int32, Kind, Slot, UInt32, UInt64, Width
from rushlight.formats.xnnpack.nodes import Operation

EXTERNAL_INPUT, EXTERNAL_OUTPUT = 1, 2
MOST_DIMENSIONS = 6


class Datatype(IntEnum):
    """After `q`: `c` has a scale per channel, `b` per block, and `d` one chosen at run time."""

    invalid = 0
    fp32 = 1
    fp16 = 2
    qint8 = 3
    quint8 = 4
    qint32 = 5
    qcint8 = 6
    qcint32 = 7
    qcint4 = 8
    qdint8 = 9
    qbint4 = 10
    qpint8 = 11
    int32 = 12
    pfp32 = 13
    bf16 = 14


Scales = Annotated[list[Float32], Slot(0)]
ScalesStart = Annotated[bytes | memoryview | None, Kind.BLOB, Slot(0)]
"""The same vector as a view of the file, which tells a reader where it starts. Write None."""


@dataclass
class PerChannel:
    scale: Scales
    channel_dim: Int32
    scale_buffer_idx: UInt32 = 0  # if not 0, the scales are this constant
    num_scales: UInt32 = 0
    start: ScalesStart = None


@dataclass
class PerTensor:
    scale: Float32
    zero_point: Int32


@dataclass
class PerTokenDynamic:
    num_nonbatch_dims: Int32


@dataclass
class PerChannelGroup:
    scale: Scales
    channel_dim: Int32
    group_size: Int32
    scale_buffer_idx: Annotated[UInt32, Slot(4)] = 0
    num_scales: Annotated[UInt32, Slot(5)] = 0
    start: ScalesStart = None


type Parameters = PerChannel | PerTensor | PerTokenDynamic | PerChannelGroup


@dataclass
class TensorValue:
    datatype: Annotated[Datatype, Width("h")]
    num_dims: UInt32
    dims: list[UInt32]  # in memory order; only a constant's are binding
    constant_buffer_idx: UInt32
    external_id: UInt32  # the position among the call's arguments
    flags: UInt32
    id_out: UInt32


@dataclass
class QuantizedValue:
    tensor_value: TensorValue
    quant_params: Parameters


@dataclass
class Value:
    content: TensorValue | QuantizedValue

    @property
    def tensor(self) -> TensorValue:
        content = self.content
        return content.tensor_value if isinstance(content, QuantizedValue) else content

    @property
    def parameters(self) -> Parameters | None:
        return self.content.quant_params if isinstance(self.content, QuantizedValue) else None


@dataclass
class Limits:
    output_min: Float32
    output_max: Float32


@dataclass
class Node:
    operation: Operation
    debug_handle: UInt32 = 0
    limits: Limits | None = None


@dataclass
class ConstantData:
    offset: UInt64
    size: UInt64
    named_key: str | None = None  # ExecuTorch takes an empty string for a key


@dataclass
class Graph:
    version: str = "0"
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    num_externs: UInt32 = 0
    input_ids: list[UInt32] = field(default_factory=list)
    output_ids: list[UInt32] = field(default_factory=list)
    constant_buffer: list[Buffer] | None = None  # only in a payload with no header
    constant_data: Annotated[list[ConstantData], Slot(8)] = field(
        default_factory=lambda: [ConstantData(0, 0)]
    )
