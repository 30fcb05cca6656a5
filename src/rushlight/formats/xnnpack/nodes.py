"""The tables of XNNPACK's operations. Pictures are [batch, height, width, channels]."""

from dataclasses import dataclass, fields

from rushlight.formats.tables.declaration import Float32, UInt32

NO_VALUE = 0xFFFFFFFF
# Flags. The first makes a filter [inputs, outputs], and a right-hand matrix [columns, depth].
TRANSPOSED, ALIGN_CORNERS, KEEP_DIMS = 0x1, 0x8, 0x40


@dataclass
class Unary:
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class Binary:
    input1_id: UInt32
    input2_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class Padding:
    padding_top: UInt32
    padding_right: UInt32
    padding_bottom: UInt32
    padding_left: UInt32


@dataclass
class Convolution(Padding):
    """The filter is [outputs, height, width, inputs / groups], or [1, height, width, outputs]."""

    kernel_height: UInt32
    kernel_width: UInt32
    subsampling_height: UInt32
    subsampling_width: UInt32
    dilation_height: UInt32
    dilation_width: UInt32
    group_input_channels: UInt32
    group_output_channels: UInt32
    groups: UInt32
    adjustment_height: UInt32
    adjustment_width: UInt32
    input_id: UInt32
    filter_id: UInt32
    bias_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class Pooling(Padding):
    pooling_height: UInt32
    pooling_width: UInt32
    stride_height: UInt32
    stride_width: UInt32
    dilation_height: UInt32
    dilation_width: UInt32
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class ArgMaxPooling2d(Padding):
    pooling_height: UInt32
    pooling_width: UInt32
    input_id: UInt32
    output_value_id: UInt32
    output_index_id: UInt32
    flags: UInt32 = 0


@dataclass
class Concatenate:
    axis: UInt32
    input1_id: UInt32
    input2_id: UInt32
    input3_id: UInt32
    input4_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0
    input5_id: UInt32 = 0


@dataclass
class FullyConnected:
    input_id: UInt32
    filter_id: UInt32
    bias_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class StaticTranspose:
    num_dims: UInt32
    perm: list[UInt32]
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class StaticReshape:
    """A size of 0 is inferred."""

    num_dims: UInt32
    new_shape: list[UInt32]
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class StaticSlice:
    """A size of 0 takes the rest of its axis."""

    num_dims: UInt32
    offsets: list[UInt32]
    sizes: list[UInt32]
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class StaticConstantPad:
    pre_paddings: list[UInt32]
    post_paddings: list[UInt32]
    padding_value: Float32
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class StaticResizeBilinear2D:
    new_height: UInt32
    new_width: UInt32
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class ELU:
    alpha: Float32
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class LeakyReLU:
    negative_slope: Float32
    input_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


@dataclass
class ScaledDotProductAttention:
    query_id: UInt32
    key_id: UInt32
    value_id: UInt32
    scale_id: UInt32
    mask_id: UInt32
    output_id: UInt32
    flags: UInt32 = 0


# fmt: off
class Add(Binary): ...
class Subtract(Binary): ...
class Multiply(Binary): ...
class Div(Binary): ...
class Minimum(Binary): ...
class Maximum(Binary): ...
class PReLU(Binary): ...
class BatchMatrixMultiply(Binary): ...
class Abs(Unary): ...
class Ceiling(Unary): ...
class Clamp(Unary): ...
class Convert(Unary): ...
class Copy(Unary): ...
class Cos(Unary): ...
class Exp(Unary): ...
class Floor(Unary): ...
class Gelu(Unary): ...
class GlobalAvgPooling2d(Unary): ...
class Hardswish(Unary): ...
class Log(Unary): ...
class Negate(Unary): ...
class ReciprocalSquareRoot(Unary): ...
class Sigmoid(Unary): ...
class Sin(Unary): ...
class Softmax(Unary): ...
class Square(Unary): ...
class SquareRoot(Unary): ...
class Tanh(Unary): ...
class Conv2d(Convolution): ...
class DepthwiseConv2d(Convolution): ...
class ConvTranspose2d(Convolution): ...
class AvgPooling2d(Pooling): ...
class MaxPooling2d(Pooling): ...
class Concatenate2(Concatenate): ...
class Concatenate3(Concatenate): ...
class Concatenate4(Concatenate): ...
class Concatenate5(Concatenate): ...

# In the order of their tags, from 1.
type Operation = (
    Add | FullyConnected | Softmax | Sigmoid | StaticTranspose | Clamp | Conv2d | Div
    | StaticResizeBilinear2D | StaticConstantPad | AvgPooling2d | Minimum | DepthwiseConv2d
    | MaxPooling2d | Multiply | Subtract | Floor | Convert | GlobalAvgPooling2d | StaticReshape
    | ArgMaxPooling2d | SquareRoot | Ceiling | Hardswish | LeakyReLU | Maximum | Negate | Square
    | ELU | Abs | PReLU | Concatenate2 | Concatenate3 | Concatenate4 | StaticSlice
    | ScaledDotProductAttention | BatchMatrixMultiply | Concatenate5 | ConvTranspose2d
    | ReciprocalSquareRoot | Log | Gelu | Tanh | Exp | Sin | Copy | Cos
)
# fmt: on

CONCATENATIONS = {2: Concatenate2, 3: Concatenate3, 4: Concatenate4, 5: Concatenate5}
_PARTS: dict[type, int] = {kind: count for count, kind in CONCATENATIONS.items()}


def inputs_of(operation: Operation) -> list[int | None]:
    """The values that it reads, in declared order. None stands for a missing bias."""
    ids = [
        None if name == "bias_id" and number == NO_VALUE else number
        for name, number in _ids(operation)
        if not name.startswith("output")
    ]
    return ids[: _PARTS.get(type(operation))]


def outputs_of(operation: Operation) -> list[int]:
    return [number for name, number in _ids(operation) if name.startswith("output")]


def _ids(operation: Operation) -> list[tuple[str, int]]:
    names = (field.name for field in fields(operation))
    return [(name, getattr(operation, name)) for name in names if name.endswith("_id")]
