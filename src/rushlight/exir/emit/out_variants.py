"""Finding the overload of an operator that writes into tensors which it is given."""

import functools

from torch._ops import OpOverload

from rushlight.exir.graphs import QUANTIZED_LIBRARIES

# An out variant takes these from its output.
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
# Files name out variants of quantized operators, which PyTorch does not know. Declaring them would
# clash with ExecuTorch's kernels in the same process.
_QUANTIZED_OVERLOADS = {"": "out", "tensor": "Tensor_out", "dtype": "dtype_out"}
# For the same reason, these stand in for operators that only ExecuTorch declares.
_STAND_INS = {"rushlight::embedding_4bit": "quantized_decomposed::embedding_4bit"}


def name_in_file(operator: OpOverload) -> str:
    return _STAND_INS.get(operator._schema.name, operator._schema.name)


def out_overload(operator: OpOverload) -> str:
    name = operator._schema.overload_name
    quantized = operator.namespace in QUANTIZED_LIBRARIES
    return _QUANTIZED_OVERLOADS.get(name, name) if quantized else name


@functools.cache
def out_variant(functional: OpOverload) -> OpOverload | None:
    packet = functional.overloadpacket
    overloads = [getattr(packet, name) for name in packet.overloads()]
    wanted = _inputs(functional)
    for inputs in (wanted, [item for item in wanted if item[0] not in _TENSOR_OPTIONS]):
        for overload in overloads:
            outs = sum(parameter.is_out for parameter in overload._schema.arguments)
            if outs == len(functional._schema.returns) and _inputs(overload) == inputs:
                return overload
    return None


def _inputs(operator: OpOverload) -> list[tuple[str, str]]:
    return [(p.name, str(p.type)) for p in operator._schema.arguments if not p.is_out]
