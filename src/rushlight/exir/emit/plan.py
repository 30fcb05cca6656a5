"""Building one execution plan: its values, its instructions and its memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rushlight.errors import UnsupportedError
from rushlight.exir.emit.memory import Block, place_blocks
from rushlight.exir.emit.storage import Storage, Stored, scalar_type_of
from rushlight.formats import schema


class Slot:
    """An index into a plan's values, as opposed to a literal."""

    def __init__(self, index: int) -> None:
        self.index = index


class PlanBuilder:
    def __init__(self, storage: Storage) -> None:
        self.values: list[schema.EValue] = []
        self.instructions: list[schema.Instruction] = []
        self.delegates: list[schema.BackendDelegate] = []
        self.delegate_results: list[int] = []
        self._storage = storage
        self._operators: dict[tuple[str, str], int] = {}
        self._blocks: dict[int, Block] = {}
        self._views: dict[int, Block] = {}
        self._stored: dict[Stored, Slot] = {}
        self._moved: list[int] = []

    def add(self, value: Any) -> Slot:
        self.values.append(schema.EValue(value))
        return Slot(len(self.values) - 1)

    def tensor(
        self, dtype: torch.dtype, sizes: list[int], static: bool = True, planned: bool = True
    ) -> Slot:
        """A row-major tensor, which is alive from the next instruction if it is planned."""
        if len(sizes) > 16 or any(size >= 2**31 for size in sizes):
            raise UnsupportedError(f"a tensor of shape {sizes}, which is beyond a .pte's limits")
        dynamism = schema.TensorShapeDynamism
        slot = self.add(
            schema.Tensor(
                scalar_type=scalar_type_of(dtype),
                storage_offset=0,
                sizes=sizes,
                dim_order=list(range(len(sizes))),
                requires_grad=False,
                layout=0,
                data_buffer_idx=0,
                allocation_info=None,
                shape_dynamism=dynamism.STATIC if static else dynamism.DYNAMIC_BOUND,
            )
        )
        if planned:
            now = len(self.instructions)
            self._blocks[slot.index] = Block(torch.Size(sizes).numel() * dtype.itemsize, now, now)
        return slot

    def stored(self, item: Stored) -> Slot:
        if item not in self._stored:
            slot = self.tensor(item.tensor.dtype, list(item.tensor.shape), planned=False)
            tensor = self.tensor_at(slot.index)
            tensor.data_buffer_idx = self._storage.data_index(item)
            if item.name is not None:
                tensor.extra_tensor_info = schema.ExtraTensorInfo(fully_qualified_name=item.name)
            if item.mutable:
                tensor.allocation_info = _allocation(self._storage.state_arena, item.offset)
            self._stored[item] = slot
        return self._stored[item]

    def literal(self, value: Any, kind: Any = None) -> Slot:
        """The slot for an argument, where `kind` is the parameter's TorchScript type if known."""
        if isinstance(kind, torch.OptionalType):
            kind = kind.getElementType()
        match value:
            case Slot():
                return value
            # Every tensor is row-major and on the CPU.
            case None | torch.memory_format() | torch.device():
                return self.add(schema.Null())
            case _ if isinstance(kind, torch.ListType):
                items = value if isinstance(value, list | tuple) else [value]
                return self.add(self._list(items, kind.getElementType()))
            case int() | float() if isinstance(value, float) or isinstance(kind, torch.FloatType):
                return self.add(schema.Double(float(value)))
            case bool():
                return self.add(schema.Bool(value))
            case int() if isinstance(kind, torch.BoolType):
                return self.add(schema.Bool(bool(value)))
            case int() if -(2**63) <= value < 2**63:
                return self.add(schema.Int(value))
            case complex() if isinstance(kind, torch.NumberType):
                # The format has no complex values, so an instruction makes one from its parts.
                args = [*map(self.literal, (value.real, value.imag)), self.add(schema.Double(0.0))]
                self.call("aten::Complex", "float", args)
                return args[-1]
            case str():
                return self.add(schema.String(value))
            case torch.dtype():
                return self.add(schema.Int(int(scalar_type_of(value))))
            case torch.strided:
                return self.add(schema.Int(0))
            case torch.Tensor():
                return self.stored(Stored(None, value))
        raise UnsupportedError(f"the value {value!r}, which a .pte cannot hold")

    def _list(self, items: Any, kind: Any) -> Any:
        if isinstance(kind, torch.TensorType):
            return schema.TensorList([item.index for item in items])
        if isinstance(kind, torch.OptionalType):
            return schema.OptionalTensorList([-1 if item is None else item.index for item in items])
        if isinstance(kind, torch.IntType | torch.SymIntType):
            return schema.IntList([self.literal(item).index for item in items])
        if not any(isinstance(item, Slot) for item in items):
            if isinstance(kind, torch.FloatType):
                return schema.DoubleList([float(item) for item in items])
            if isinstance(kind, torch.BoolType):
                return schema.BoolList([bool(item) for item in items])
        raise UnsupportedError(f"a list of {kind}, which a .pte cannot hold")

    def tensor_list(self, slots: Any) -> Slot:
        return self.add(schema.TensorList([slot.index for slot in pytree.tree_leaves(slots)]))

    def call(self, name: str, overload: str, args: list[Slot]) -> None:
        operator = self._operators.setdefault((name, overload), len(self._operators))
        self._append(schema.KernelCall(operator, [slot.index for slot in args]))

    def call_delegate(
        self, delegate: schema.BackendDelegate, inputs: list[Slot], results: list[Slot]
    ) -> None:
        args = inputs + results
        self.delegates.append(delegate)
        self.delegate_results.append(len(results))
        self._append(schema.DelegateCall(len(self.delegates) - 1, [slot.index for slot in args]))

    def _append(self, call: schema.KernelCall | schema.DelegateCall) -> None:
        self._keep_alive(call.args)
        self.instructions.append(schema.Instruction(call))

    def assign(self, variable: Slot, value: Slot) -> None:
        """Copy a number, or a tensor's shape and elements."""
        if isinstance(self.values[variable.index].val, schema.Tensor):
            self.call("aten::clone", "out", [value, self.literal(None), variable, variable])
        else:
            self.move(variable, value)

    def move(self, variable: Slot, value: Slot) -> None:
        """Make the variable stand for the value. A tensor is not copied, so it lives on."""
        self.instructions.append(schema.Instruction(schema.MoveCall(value.index, variable.index)))
        if isinstance(self.values[value.index].val, schema.Tensor):
            self._moved.append(value.index)

    def duplicate(self, variable: Slot) -> Slot:
        """A copy of a number or of a planned tensor, which later assignments leave alone."""
        copy = self.add(replace(self.values[variable.index].val))  # type: ignore[type-var]
        if block := self._blocks.get(variable.index):
            now = len(self.instructions)
            self._blocks[copy.index] = Block(block.size, now, now)
        self.assign(copy, variable)
        return copy

    def jump_unless(self, condition: Any, destination: int = -1) -> schema.JumpFalseCall:
        """A jump. `land` gives one that goes forward its destination."""
        jump = schema.JumpFalseCall(self.literal(condition).index, destination)
        self._keep_alive([jump.cond_value_index])
        self.instructions.append(schema.Instruction(jump))
        return jump

    def land(self, jump: schema.JumpFalseCall) -> None:
        jump.destination_instruction = len(self.instructions)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Any], None]]:
        """Repeat what is added inside. Call the result with a condition to leave if it is false."""
        start, exits = len(self.instructions), list[schema.JumpFalseCall]()
        older = list(self._blocks.values())
        yield lambda condition: exits.append(self.jump_unless(condition))
        for block in older:
            if block.last >= start:  # The next trip reads it again.
                block.last = len(self.instructions)
        self.jump_unless(False, start)
        for jump in exits:
            self.land(jump)

    def alias(self, view: Slot, source: Slot) -> None:
        """Keep the source's memory for as long as the view is in use."""
        if block := self._block_of(source.index):
            self._views[view.index] = block

    def unplan(self, slot: Slot) -> None:
        """Leave a tensor's memory to the caller."""
        self._blocks.pop(slot.index, None)

    def _block_of(self, index: int) -> Block | None:
        return self._blocks.get(index) or self._views.get(index)

    def _keep_alive(self, indices: list[int]) -> None:
        for index in indices:
            value = self.values[index].val
            if isinstance(value, schema.TensorList | schema.OptionalTensorList):
                self._keep_alive([item for item in value.items if item >= 0])
            elif block := self._block_of(index):
                block.last = len(self.instructions)

    def tensor_at(self, index: int) -> Any:
        return self.values[index].val

    def finish(
        self,
        name: str,
        inputs: list[Slot],
        outputs: list[Slot],
        trees: schema.ContainerMetadata,
        alignment: int = 16,
    ) -> schema.ExecutionPlan:
        self._keep_alive([*self._moved, *(slot.index for slot in outputs)])
        return schema.ExecutionPlan(
            name=name,
            container_meta_type=trees,
            values=self.values,
            inputs=[slot.index for slot in inputs],
            outputs=[slot.index for slot in outputs],
            chains=[
                schema.Chain(
                    [slot.index for slot in inputs],
                    [slot.index for slot in outputs],
                    self.instructions,
                    None,
                )
            ],
            operators=[schema.Operator(*operator) for operator in self._operators],
            delegates=self.delegates,
            non_const_buffer_sizes=self._plan_memory(alignment),
        )

    def _plan_memory(self, alignment: int) -> list[int]:
        has_state = any(item.mutable for item in self._stored)
        state = self._storage.state_size if has_state else 0
        start = state if self._storage.state_arena == 1 else 0
        size = start + place_blocks(list(self._blocks.values()), alignment)
        for index, block in self._blocks.items():
            self.tensor_at(index).allocation_info = _allocation(1, start + block.offset)
        if has_state and self._storage.state_arena == 2:
            return [0, size, state]
        return [0, size] if has_state or self._blocks else [0]


def _allocation(arena: int, offset: int) -> schema.AllocationDetails:
    return schema.AllocationDetails(arena, offset & 0xFFFFFFFF, offset >> 32)
