"""The limits that can be checked on the file alone, before any work is spent on it."""

from collections.abc import Iterator

from rushlight.compiler.graph.lifting.instructions import Instructions
from rushlight.formats import schema, xnnpack
from rushlight.formats.pte import ProgramFile
from rushlight.formats.xnnpack.payload import Payload
from rushlight.limits import Limits

_BYTES_PER_STEP = 4096
_LISTS = (
    schema.IntList,
    schema.DoubleList,
    schema.BoolList,
    schema.TensorList,
    schema.OptionalTensorList,
)


def admit(file: ProgramFile, limits: Limits) -> dict[str, int]:
    """Refuse a verified file that is past a limit. The result is each method's length."""
    lengths, total = {}, 0
    for plan in file.program.execution_plan:
        where, before = f"{file.name}, method {plan.name!r},", total
        tensors = (value.val for value in plan.values if isinstance(value.val, schema.Tensor))
        rank = max((len(tensor.sizes) for tensor in tensors), default=0)
        limits.check("rank", rank, f"{where} has a tensor with {rank} axes")
        code = Instructions(file, plan)
        depth = max(code.depths)
        limits.check("nesting", depth, f"{where} has branches and loops {depth} deep")
        for length in _lengths(file, code):
            total += length
            if total > limits.instructions:
                limits.check("instructions", total, f"{file.name} has at least {total:,} steps")
        lengths[plan.name] = total - before
    return lengths


def _lengths(file: ProgramFile, code: Instructions) -> Iterator[int]:
    """A list or a payload is stored once, but is worked through at each use."""
    plan = code.plan

    def items(numbers: list[int]) -> int:
        values = (plan.values[number].val for number in numbers)
        return sum(len(value.items) for value in values if isinstance(value, _LISTS))

    yield 1 + items(plan.inputs + plan.outputs)
    for call in code.calls:
        yield 1 + items(getattr(call, "args", []))
        if isinstance(call, schema.DelegateCall):
            delegate = plan.delegates[call.delegate_index]
            if delegate.id == xnnpack.BACKEND_ID:
                payload = Payload(file, file.delegate_span(delegate), len(call.args))
                graph, pages = payload.graph, payload.table_bytes // _BYTES_PER_STEP
                yield max(len(graph.nodes), len(graph.values), pages)
