"""Finding the overload of an operator that writes into tensors which it is given."""

import functools

from torch._ops import OpOverload

# An out variant takes these from its output.
_TENSOR_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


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
