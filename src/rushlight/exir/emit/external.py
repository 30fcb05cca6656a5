"""Moving an emitted program's tensors out to `.ptd` files."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rushlight.exir.emit.output import EmitterOutput
from rushlight.formats import schema
from rushlight.formats.named_data import BufferPool


def tensors_of(program: schema.Program) -> Iterator[schema.Tensor]:
    for plan in program.execution_plan:
        yield from (value.val for value in plan.values if isinstance(value.val, schema.Tensor))


def external_name(tensor: schema.Tensor) -> str | None:
    info = tensor.extra_tensor_info
    external = info is not None and info.location == schema.TensorDataLocation.EXTERNAL
    return info.fully_qualified_name if info and external else None


def move_out(output: EmitterOutput, tags: dict[str, str]) -> EmitterOutput:
    """A copy of a self-contained `output` in which each tensor named in `tags` is external."""
    if not tags:
        return output
    constants = _Kept(output.program.constant_buffer)
    states = _Kept(output.mutable_data or [])
    external = BufferPool()
    files: dict[str, dict[str, int]] = {}

    def move(tensor: schema.Tensor) -> schema.Tensor:
        table = states if tensor.allocation_info else constants
        info = tensor.extra_tensor_info
        if info is None or (name := info.fully_qualified_name) not in tags:
            return replace(tensor, data_buffer_idx=table.keep(tensor.data_buffer_idx))
        entries = files.setdefault(tags[name], {})
        if name not in entries:
            entries[name] = external.add(table.old[tensor.data_buffer_idx].storage)
        info = replace(info, location=schema.TensorDataLocation.EXTERNAL)
        return replace(tensor, data_buffer_idx=0, extra_tensor_info=info)

    plans = [_map_stored_tensors(plan, move) for plan in output.program.execution_plan]
    return replace(
        output,
        program=replace(output.program, execution_plan=plans, constant_buffer=constants.new),
        mutable_data=states.new if len(states.new) > 1 else None,
        external_constant_buffer=list(external.buffers),
        external_constant_map=files,
    )


def _map_stored_tensors(
    plan: schema.ExecutionPlan, function: Callable[[schema.Tensor], schema.Tensor]
) -> schema.ExecutionPlan:
    def visit(value: Any) -> Any:
        stored = isinstance(value.val, schema.Tensor) and value.val.data_buffer_idx
        return schema.EValue(function(value.val)) if stored else value

    return replace(plan, values=[visit(value) for value in plan.values])


class _Kept:
    """The buffers of a table that stay in the program, numbered afresh."""

    def __init__(self, old: list[schema.Buffer]) -> None:
        self.old, self.new = old, old[:1]
        self._indices: dict[int, int] = {}

    def keep(self, index: int) -> int:
        if index not in self._indices:
            self._indices[index] = len(self.new)
            self.new.append(self.old[index])
        return self._indices[index]
