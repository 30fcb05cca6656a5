"""How a delegate's values are stored: as floats, or as integers with scales."""

import math
from typing import NamedTuple

from rushlight.compiler.artifact import Source
from rushlight.compiler.dtypes import is_float
from rushlight.compiler.graph.lifting.frame import Frame
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import Refusal, require
from rushlight.compiler.graph.operators.quantized import (
    Blocks,
    Parameter,
    choose_per_block,
    dequantize,
    quantize,
)
from rushlight.compiler.graph.operators.quantized_weights import dequantize_int4
from rushlight.compiler.graph.operators.views import converted, narrow, reshape
from rushlight.formats.scalar_types import ScalarType, byte_size, numpy_dtype
from rushlight.formats.xnnpack.graph import (
    Datatype,
    PerChannel,
    PerChannelGroup,
    PerTensor,
    PerTokenDynamic,
    TensorValue,
    Value,
)
from rushlight.formats.xnnpack.payload import Constant, Payload

# The type of the stored elements, and the parameters that go with them.
_STORAGE: dict[Datatype, tuple[ScalarType, type]] = {
    Datatype.fp32: (ScalarType.FLOAT, type(None)),
    Datatype.fp16: (ScalarType.HALF, type(None)),
    Datatype.bf16: (ScalarType.BFLOAT16, type(None)),
    Datatype.qint8: (ScalarType.CHAR, PerTensor),
    Datatype.quint8: (ScalarType.BYTE, PerTensor),
    Datatype.qint32: (ScalarType.INT, PerTensor),
    Datatype.qcint8: (ScalarType.CHAR, PerChannel),
    Datatype.qcint32: (ScalarType.INT, PerChannel),
    Datatype.qcint4: (ScalarType.BYTE, PerChannel),
    Datatype.qbint4: (ScalarType.BYTE, PerChannelGroup),
    Datatype.qdint8: (ScalarType.CHAR, PerTokenDynamic),
}


class _Scheme(NamedTuple):
    blocks: Blocks
    scale: Parameter
    zero: Parameter


def _scalar_type(value: Value) -> ScalarType:
    datatype = value.tensor.datatype
    require(datatype in _STORAGE, f"values of type {datatype.name} are not supported")
    kind, parameters = _STORAGE[datatype]
    suits = isinstance(value.parameters, parameters)
    require(suits, f"value {value.tensor.id_out} has parameters that do not suit {datatype.name}")
    return kind


class Values:
    """Operations see only real numbers. The compiler's passes find the integers beneath them."""

    def __init__(self, payload: Payload, frame: Frame) -> None:
        self._payload, self._frame = payload, frame
        self._stored: dict[int, Tensor] = {}
        self._real: dict[int, Tensor] = {}

    def receive(self, value: TensorValue, argument: Tensor) -> None:
        declared = self._payload.values[value.id_out]
        dtype = numpy_dtype(_scalar_type(declared))
        require(argument.dtype == dtype, f"it takes {dtype}, but is given {argument.dtype}")
        stored = argument if argument.rank else reshape(argument, (1,))
        self._hold(value.id_out, stored, self._scheme(declared, stored))

    def read(self, number: int) -> Tensor:
        if number not in self._real:
            self._load(self._payload.values[number])
        return self._real[number]

    def stored(self, number: int) -> Tensor:
        """The elements that a caller is given."""
        self.read(number)
        return self._stored[number]

    def write(self, number: int, result: Tensor) -> None:
        value = self._payload.values[number]
        dtype, scheme = numpy_dtype(_scalar_type(value)), self._scheme(value, result)
        if scheme is not None:
            result = quantize(result, *scheme, None, None, dtype)
        elif is_float(result.dtype):  # ExecuTorch declares the positions of maxima as floats.
            result = converted(result, dtype)
        self._hold(number, result, scheme)

    def _hold(self, number: int, stored: Tensor, scheme: _Scheme | None) -> None:
        self._stored[number] = stored
        self._real[number] = stored if scheme is None else dequantize(stored, *scheme)

    def _scheme(self, value: Value, x: Tensor) -> _Scheme | None:
        match value.parameters:
            case None:
                return None
            case PerTensor(scale, zero):
                require(0 < scale < math.inf, f"a value has the scale {scale}")
                return _Scheme([None] * x.rank, scale, zero)
            case PerTokenDynamic(shared):
                require(0 <= shared <= x.rank, f"a tensor of rank {x.rank} lacks {shared} axes")
                blocks = [*[1] * (x.rank - shared), *[None] * shared]
                chosen = choose_per_block(
                    x, "ASYMMETRIC", blocks, ScalarType.CHAR, *(None,) * 3, ScalarType.FLOAT, None
                )
                return _Scheme(blocks, *chosen)
            case PerChannel(channel_dim=axis) as parameters:
                sizes = value.tensor.dims
                require(0 <= axis < len(sizes), f"a tensor of rank {len(sizes)} has no axis {axis}")
                blocks = [1 if dim == axis else None for dim in range(x.rank)]
                return _Scheme(blocks, self._scales(parameters, (sizes[axis],)), None)
        raise Refusal("only constants can be quantized in groups")

    def _load(self, value: Value) -> None:
        kind, tensor, parameters = _scalar_type(value), value.tensor, value.parameters
        if tensor.datatype in (Datatype.qcint4, Datatype.qbint4):
            assert isinstance(parameters, PerChannel | PerChannelGroup)
            self._hold(tensor.id_out, self._four_bits(tensor, parameters), None)
        else:
            stored = self._constant(tensor.constant_buffer_idx, kind, tuple(tensor.dims) or (1,))
            self._hold(tensor.id_out, stored, self._scheme(value, stored))

    def _four_bits(self, tensor: TensorValue, parameters: PerChannel | PerChannelGroup) -> Tensor:
        by_rows = len(tensor.dims) >= 2 and parameters.channel_dim == 0
        require(by_rows, "4-bit weights need their scales by row")
        rows, width, groups = tensor.dims[0], math.prod(tensor.dims[1:]), 1
        if isinstance(parameters, PerChannelGroup):
            group = parameters.group_size
            whole = group > 0 and group % 2 == 0 and width % group == 0
            require(whole, f"groups of {group} do not suit rows of {width}")
            groups = width // group
        packed = self._constant(tensor.constant_buffer_idx, ScalarType.BYTE, (rows, -(-width // 2)))
        padded = dequantize_int4(packed, self._scales(parameters, (rows, groups)))
        return reshape(narrow(padded, 1, 0, width), tensor.dims)

    def _scales(self, parameters: PerChannel | PerChannelGroup, sizes: tuple[int, ...]) -> Tensor:
        kind = ScalarType.FLOAT if isinstance(parameters, PerChannel) else ScalarType.BFLOAT16
        if parameters.scale_buffer_idx:
            return self._constant(parameters.scale_buffer_idx, kind, sizes)
        listed = self._payload.listed_scales(parameters, math.prod(sizes))
        return converted(self._tensor(listed, ScalarType.FLOAT, sizes), numpy_dtype(kind))

    def _constant(self, index: int, kind: ScalarType, sizes: tuple[int, ...]) -> Tensor:
        return self._tensor(self._payload.constant(index, byte_size(kind, sizes)), kind, sizes)

    def _tensor(self, place: Constant, kind: ScalarType, sizes: tuple[int, ...]) -> Tensor:
        order = tuple(range(len(sizes)))
        return self._frame.stored(Source(place.key, *place.span, int(kind), sizes, order))
