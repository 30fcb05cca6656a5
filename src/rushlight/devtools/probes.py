"""A copy of a program that also returns what each of its layers computes. Needs no torch."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from rushlight.compiler.graph.lifting.instructions import Instructions
from rushlight.formats import schema
from rushlight.formats.files import unchanged
from rushlight.formats.metadata import METADATA_KEY, Metadata, MethodInfo
from rushlight.formats.named_data import DataEntry, DataPayload
from rushlight.formats.pte import ProgramFile, write_program
from rushlight.runtime.external import ExternalData

# For each operator that may be a layer, where its weight is, and whether it adds the bias itself.
_LAYERS = {
    "aten::convolution.out": (1, True),
    "aten::addmm.out": (2, True),
    "aten::linear.out": (1, True),
    "aten::embedding.out": (0, True),
    "aten::mm.out": (1, False),
    "aten::bmm.out": (1, False),
}


class Probe(NamedTuple):
    module: str | None
    """None in a file that records no module paths."""
    instruction: int
    has_bias: bool
    quantized: bool


def find_layers(instructions: Instructions) -> list[Probe]:
    """The matmuls and look-ups whose weights are stored in the file, in order."""
    plan, modules = instructions.plan, instructions.info.modules
    # For each value that depends on no input, whether it was dequantized.
    stored = {
        number: False
        for number, value in enumerate(plan.values)
        if isinstance(tensor := value.val, schema.Tensor)
        and tensor.allocation_info is None
        and (tensor.data_buffer_idx or tensor.external_key is not None)
    }
    probes = []
    for position, call in enumerate(instructions.calls):
        if not isinstance(call, schema.KernelCall) or instructions.controlled[position]:
            continue
        name, (read, written) = instructions.name(call), instructions.split(call)
        tensors = [n for n in read if isinstance(plan.values[n].val, schema.Tensor)]
        if name in _LAYERS and (weight := read[_LAYERS[name][0]]) in stored:
            module = modules[position] if modules else None
            probes.append(Probe(module, position, _LAYERS[name][1], stored[weight]))
        if tensors and all(number in stored for number in tensors):
            quantized = "dequantize" in name or any(stored[number] for number in tensors)
            stored |= dict.fromkeys(written, quantized)
    return probes


def _returning(instructions: Instructions, positions: list[int]) -> schema.ExecutionPlan:
    """The plan, also returning the results of some instructions, copied before memory is reused."""
    plan = instructions.plan
    values, nothing = [*plan.values, schema.EValue(schema.Null())], len(plan.values)
    outputs, calls, ordered = {}, [], sorted(positions)
    for position, call in enumerate(instructions.calls):
        if isinstance(call, schema.JumpFalseCall):
            end = call.destination_instruction
            call = replace(call, destination_instruction=end + bisect_left(ordered, end))
        calls.append(call)
        if isinstance(call, schema.KernelCall) and position in positions:
            (result,) = instructions.split(call)[1]
            outputs[position] = copy = len(values)
            values.append(schema.EValue(replace(values[result].val, allocation_info=None)))  # type: ignore[arg-type]
            calls.append(schema.KernelCall(len(plan.operators), [result, nothing, copy, copy]))
    return replace(
        plan,
        values=values,
        outputs=[*plan.outputs, *(outputs[position] for position in positions)],
        container_meta_type=schema.ContainerMetadata("", ""),
        chains=[schema.Chain([], [], list(map(schema.Instruction, calls)), None)],
        operators=[*plan.operators, schema.Operator("aten::clone", "out")],
    )


def with_probes(
    file: ProgramFile, external: ExternalData, instructions: Instructions, probes: Iterable[Probe]
) -> bytes:
    """A whole program of the one method, whose flat result ends with the probes' tensors."""
    plan = _returning(instructions, [probe.instruction for probe in probes])
    constants: list[bytes | memoryview] = [b""]
    states: list[bytes | memoryview] = [b""]

    def moved(value: schema.EValue) -> schema.EValue:
        if not isinstance(tensor := value.val, schema.Tensor):
            return value
        if tensor.external_key is not None:
            stored = external.tensor_bytes(tensor.external_key, tensor.tensor_layout)
            with unchanged([stored]):
                data = memoryview(bytes(stored))
        elif span := file.tensor_span(tensor):
            data = span.of(file.data)
        else:
            return value
        table = constants if tensor.allocation_info is None else states
        table.append(data)
        return schema.EValue(
            replace(tensor, data_buffer_idx=len(table) - 1, extra_tensor_info=None)
        )

    inline = schema.DataLocation.INLINE
    copy = replace(
        plan,
        values=list(map(moved, plan.values)),
        delegates=[
            replace(delegate, processed=schema.BackendDelegateDataReference(inline, index))
            for index, delegate in enumerate(plan.delegates)
        ],
    )
    payloads = [file.delegate_span(delegate).of(file.data) for delegate in plan.delegates]
    program = replace(
        file.program,
        execution_plan=[copy],
        segments=[],
        mutable_data_segments=None,
        backend_delegate_data=list(map(schema.BackendDelegateInlineData, payloads)),
    )
    # The rest of the metadata is by instruction, and no longer lines up.
    info = MethodInfo(instructions.info.inputs, instructions.info.symbols)
    blobs: dict[str, Any] = {key: span.of(file.data) for key, span in file.named_data.items()}
    blobs[METADATA_KEY] = Metadata({plan.name: info}).to_bytes()
    entries = {key: DataEntry(index, 16, None) for index, key in enumerate(blobs)}
    return bytes(write_program(program, constants, states, DataPayload([*blobs.values()], entries)))
