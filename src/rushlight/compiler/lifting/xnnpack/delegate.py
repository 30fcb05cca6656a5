"""Runs a delegate's nodes on symbolic tensors."""

import math
from collections.abc import Sequence

from rushlight.compiler.artifact import Source
from rushlight.compiler.dtypes import is_float
from rushlight.compiler.ir.graph import Tensor
from rushlight.compiler.lifting.frame import Frame
from rushlight.compiler.lifting.xnnpack.operations import evaluate
from rushlight.compiler.operators.arithmetic import clamp
from rushlight.compiler.operators.conditions import Refusal, require
from rushlight.compiler.operators.views import converted, permute, reshape
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import ScalarType, byte_size, numpy_dtype
from rushlight.formats.xnnpack.graph import Datatype, Limits, Node, TensorValue
from rushlight.formats.xnnpack.nodes import inputs_of, outputs_of
from rushlight.formats.xnnpack.payload import Payload

_FLOATS = {
    Datatype.fp32: ScalarType.FLOAT,
    Datatype.fp16: ScalarType.HALF,
    Datatype.bf16: ScalarType.BFLOAT16,
}


def open_delegate(
    file: ProgramFile, delegate: schema.BackendDelegate, args: list[int], frame: Frame
) -> dict[int, Tensor]:
    """The results of a call, by their numbers among the plan's values."""
    payload = Payload(file, file.delegate_span(delegate), len(args))
    values = _Values(payload, frame)
    for value in payload.inputs:
        number = args[value.external_id]
        order = _memory_order(_declared(frame, number), value)
        values.receive(value, permute(frame.read(number), order))
    for position, node in enumerate(payload.graph.nodes):
        try:
            values.run(node)
        except (Refusal, OverflowError) as refusal:
            raise Refusal(f"node {position} ({type(node.operation).__name__}): {refusal}") from None
    numbers = {args[value.external_id]: value for value in payload.outputs}
    return {
        number: _as_declared(values.read(value.id_out), _declared(frame, number), value)
        for number, value in numbers.items()
    }


def _declared(frame: Frame, number: int) -> schema.Tensor:
    declared = frame.declared[number]
    if not isinstance(declared, schema.Tensor):
        raise Refusal("its arguments and results must be tensors")
    return declared


def _memory_order(declared: schema.Tensor, value: TensorValue) -> Sequence[int]:
    """Axes of size 1 can lie anywhere, and a program and its delegate may place them apart."""
    sizes, own = declared.sizes, declared.dim_order
    for order in (own, (0, 1, 2, 3), (0, 2, 3, 1)) if len(sizes) == 4 else (own, sorted(own)):
        same_bytes = [d for d in order if sizes[d] != 1] == [d for d in own if sizes[d] != 1]
        if same_bytes and [sizes[d] == 1 for d in order] == [n == 1 for n in value.dims]:
            return order
    return own


def _as_declared(result: Tensor, declared: schema.Tensor, value: TensorValue) -> Tensor:
    """From memory order, in which XNNPACK has every tensor, and a scalar as one element."""
    if not declared.sizes:
        return reshape(result, ())
    require(result.rank == len(declared.sizes), "its result is declared with another rank")
    order = _memory_order(declared, value)
    return permute(result, [order.index(dim) for dim in range(result.rank)])


def _scalar_type(value: TensorValue) -> ScalarType:
    if value.datatype not in _FLOATS:
        kind = "quantized values" if value.datatype.name.startswith("q") else "values"
        raise Refusal(f"{kind} of type {value.datatype.name} are not supported")
    return _FLOATS[value.datatype]


def _limited(x: Tensor, limits: Limits | None) -> Tensor:
    if limits is None:
        return x
    low, high = limits.output_min, limits.output_max
    return clamp(x, None if low == -math.inf else low, None if high == math.inf else high)


class _Values:
    """Operations see only real numbers: how a value is stored matters to `read` and `write`."""

    def __init__(self, payload: Payload, frame: Frame) -> None:
        self._payload, self._frame = payload, frame
        self._tensors: dict[int, Tensor] = {}

    def receive(self, value: TensorValue, argument: Tensor) -> None:
        dtype = numpy_dtype(_scalar_type(value))
        require(argument.dtype == dtype, f"it takes {dtype}, but is given {argument.dtype}")
        self._tensors[value.id_out] = argument if argument.rank else reshape(argument, (1,))

    def run(self, node: Node) -> None:
        operands = [None if n is None else self.read(n) for n in inputs_of(node.operation)]
        results = evaluate(node.operation, operands)
        for number, result in zip(outputs_of(node.operation), results, strict=True):
            self.write(number, _limited(result, node.limits))

    def read(self, number: int) -> Tensor:
        if number not in self._tensors:
            self._tensors[number] = self._constant(self._payload.values[number].tensor)
        return self._tensors[number]

    def write(self, number: int, result: Tensor) -> None:
        dtype = numpy_dtype(_scalar_type(self._payload.values[number].tensor))
        # ExecuTorch declares the positions of maxima as floats.
        self._tensors[number] = converted(result, dtype) if is_float(result.dtype) else result

    def _constant(self, value: TensorValue) -> Tensor:
        kind, sizes = _scalar_type(value), tuple(value.dims) or (1,)
        key, span = self._payload.constant(value.constant_buffer_idx, byte_size(kind, sizes))
        return self._frame.stored(Source(key, *span, int(kind), sizes, tuple(range(len(sizes)))))
