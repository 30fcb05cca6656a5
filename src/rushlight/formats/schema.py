"""The tables of a `.pte` file, with ExecuTorch's names and fields.

The annotations are also the wire format (see `tables.declaration`), so the order of
fields and of a union's members is fixed.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

from rushlight.formats.cord import Borrower
from rushlight.formats.layout import TensorLayout
from rushlight.formats.layout import TensorShapeDynamism as TensorShapeDynamism
from rushlight.formats.scalar_types import ScalarType as ScalarType
from rushlight.formats.tables.declaration import (
    Blob,
    Float64,
    Int8,
    Int32,
    Int64,
    Slot,
    UInt8,
    UInt32,
    UInt64,
)


class TensorDataLocation(IntEnum):
    SEGMENT = 0
    EXTERNAL = 1


class DeviceType(IntEnum):
    CPU = 0
    CUDA = 1


class DataLocation(IntEnum):
    INLINE = 0
    SEGMENT = 1


@dataclass
class AllocationDetails:
    memory_id: UInt32
    memory_offset_low: UInt32
    memory_offset_high: UInt32

    @property
    def memory_offset(self) -> int:
        return (self.memory_offset_high << 32) + self.memory_offset_low


@dataclass
class ExtraTensorInfo:
    mutable_data_segments_idx: UInt64 = 0
    fully_qualified_name: str | None = None
    location: TensorDataLocation = TensorDataLocation.SEGMENT
    device_type: DeviceType = DeviceType.CPU
    device_index: Int8 = 0


@dataclass
class Tensor:
    scalar_type: ScalarType
    storage_offset: Int32
    sizes: list[Int32]
    dim_order: list[UInt8]
    requires_grad: bool
    layout: Annotated[Int8, Slot(7)]
    data_buffer_idx: UInt32
    allocation_info: AllocationDetails | None
    shape_dynamism: TensorShapeDynamism
    extra_tensor_info: ExtraTensorInfo | None = None

    @property
    def tensor_layout(self) -> TensorLayout:
        return TensorLayout(self.scalar_type, list(self.sizes), list(self.dim_order))

    @property
    def external_key(self) -> str | None:
        """The key of this tensor's bytes in a `.ptd`, if that is where they are."""
        info = self.extra_tensor_info
        if info is None or info.location != TensorDataLocation.EXTERNAL:
            return None
        return info.fully_qualified_name or ""


@dataclass
class Null:
    pass


@dataclass
class Int:
    int_val: Int64


@dataclass
class Bool:
    bool_val: bool


@dataclass
class Double:
    double_val: Float64


@dataclass
class String:
    string_val: str


@dataclass
class IntList:
    items: list[Int64]  # indices into the plan's values


@dataclass
class DoubleList:
    items: list[Float64]


@dataclass
class BoolList:
    items: list[bool]


@dataclass
class TensorList:
    items: list[Int32]  # indices into the plan's values


@dataclass
class OptionalTensorList:
    items: list[Int32]  # indices into the plan's values, or -1 for None


KernelTypes = (
    Null
    | Int
    | Bool
    | Double
    | Tensor
    | String
    | IntList
    | DoubleList
    | BoolList
    | TensorList
    | OptionalTensorList
)


@dataclass
class EValue:
    val: KernelTypes


@dataclass
class KernelCall:
    op_index: Int32
    args: list[Int32]


@dataclass
class DelegateScratch:
    allocation: AllocationDetails
    size: UInt64


@dataclass
class DelegateCall:
    delegate_index: Int32
    args: list[Int32]
    scratch: list[DelegateScratch] | None = None  # A backend here allocates its own.


@dataclass
class MoveCall:
    move_from: Int32
    move_to: Int32


@dataclass
class JumpFalseCall:
    cond_value_index: Int32
    destination_instruction: Int32


@dataclass
class FreeCall:
    value_index: Int32


InstructionArguments = KernelCall | DelegateCall | MoveCall | JumpFalseCall | FreeCall


@dataclass
class Instruction:
    instr_args: InstructionArguments


@dataclass
class Frame:
    filename: str
    lineno: Int32
    name: str
    context: str


@dataclass
class FrameList:
    items: list[Frame]


@dataclass
class Chain:
    inputs: list[Int32]
    outputs: list[Int32]
    instructions: list[Instruction]
    stacktrace: list[FrameList] | None


@dataclass
class Operator:
    name: str
    overload: str


@dataclass
class CompileSpec:
    key: str
    value: bytes


@dataclass
class BackendDelegateDataReference:
    location: DataLocation
    index: UInt32


@dataclass
class BackendDelegate:
    id: str
    processed: BackendDelegateDataReference
    compile_specs: list[CompileSpec]


@dataclass
class ContainerMetadata:
    encoded_inp_str: str
    encoded_out_str: str


@dataclass
class NonConstBufferDevice:
    buffer_idx: Int32 = 0
    device_type: DeviceType = DeviceType.CPU
    device_index: Int8 = 0


@dataclass
class ExecutionPlan:
    name: str
    container_meta_type: ContainerMetadata
    values: list[EValue]
    inputs: list[Int32]
    outputs: list[Int32]
    chains: list[Chain]
    operators: list[Operator]
    delegates: list[BackendDelegate]
    non_const_buffer_sizes: list[Int64]  # by memory id; entry 0 is a dummy
    non_const_buffer_device: list[NonConstBufferDevice] | None = None


@dataclass
class Buffer(Borrower):
    storage: Blob


@dataclass
class BackendDelegateInlineData(Borrower):
    data: Blob


@dataclass
class DataSegment:
    offset: UInt64  # from the segment base
    size: UInt64


@dataclass
class SubsegmentOffsets:
    segment_index: UInt32
    offsets: list[UInt64]  # by data_buffer_idx; entry 0 is a dummy


@dataclass
class NamedData:
    key: str
    segment_index: UInt32


@dataclass
class Program:
    version: UInt32
    execution_plan: list[ExecutionPlan]
    constant_buffer: list[Buffer]
    backend_delegate_data: list[BackendDelegateInlineData]
    segments: list[DataSegment]
    constant_segment: SubsegmentOffsets
    mutable_data_segments: list[SubsegmentOffsets] | None = None
    named_data: list[NamedData] | None = None
