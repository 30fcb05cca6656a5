"""Runs a delegate's nodes on symbolic tensors."""

import math
from collections.abc import Sequence

from rushlight.compiler.graph.lifting.frame import Frame
from rushlight.compiler.graph.lifting.xnnpack.operations import evaluate
from rushlight.compiler.graph.lifting.xnnpack.values import Values
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.arithmetic import clamp
from rushlight.compiler.graph.operators.conditions import Refusal, require
from rushlight.compiler.graph.operators.views import permute, reshape
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.formats.xnnpack.graph import Limits, Node, TensorValue
from rushlight.formats.xnnpack.nodes import inputs_of, outputs_of
from rushlight.formats.xnnpack.payload import Payload


def open_delegate(
    file: ProgramFile, delegate: schema.BackendDelegate, args: list[int], frame: Frame
) -> dict[int, Tensor]:
    """The results of a call, by their numbers among the plan's values."""
    payload = Payload(file, file.delegate_span(delegate), len(args))
    values = Values(payload, frame)
    for value in payload.inputs:
        number = args[value.external_id]
        order = _memory_order(_declared(frame, number), value)
        values.receive(value, permute(frame.read(number), order))
    for position, node in enumerate(payload.graph.nodes):
        try:
            _run(node, values)
        except (Refusal, OverflowError) as refusal:
            raise Refusal(f"node {position} ({type(node.operation).__name__}): {refusal}") from None
    numbers = {args[value.external_id]: value for value in payload.outputs}
    return {
        number: _as_declared(values.stored(value.id_out), _declared(frame, number), value)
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


def _limited(x: Tensor, limits: Limits | None) -> Tensor:
    if limits is None:
        return x
    low, high = limits.output_min, limits.output_max
    return clamp(x, None if low == -math.inf else low, None if high == math.inf else high)


def _run(node: Node, values: Values) -> None:
    operands = [None if n is None else values.read(n) for n in inputs_of(node.operation)]
    results = evaluate(node.operation, operands)
    for number, result in zip(outputs_of(node.operation), results, strict=True):
        values.write(number, _limited(result, node.limits))
