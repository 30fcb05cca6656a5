"""The memory that a call writes, worked out from its sizes before any of it is touched.

Buffers are planned at their upper bounds and filled from the start, so a small call touches a
little of each. A *claim* says how much, as if the arena, the results and the state lay end to end.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable, stack_array
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.index import Index, Symbol, prod, size_of, upper
from rushlight.compiler.graph.method import (
    Assign,
    Buffer,
    Given,
    Jump,
    Label,
    Method,
    Return,
    Step,
    Store,
    Tensor,
    Update,
)
from rushlight.compiler.graph.primitives.maths import at_least
from rushlight.compiler.graph.term import free
from rushlight.compiler.schedule.fusion_group import FusionGroup


class Claim(NamedTuple):
    start: int
    size: Index


class Demand:
    def __init__(self, method: Method, arena: Collection[Buffer], arena_bytes: int) -> None:
        self._states = {state.slot: state.size for state in method.states}
        signature = method.signature
        ports = [*signature.outputs, *(port for _, port in signature.mutations)]
        # A result whose size varies is copied out of the room that it is computed in.
        copies = {port.slot: 1 + any(port.size_slots) for port in ports if port.dtype is not None}
        outside = dict.fromkeys(self._states, 1) | copies

        written = [
            (known, buffer, size * outside.get(buffer.slot, 1))
            for known, buffer, size in self._written(method)
            if buffer in arena or buffer.slot in outside
        ]
        rooms: dict[int, int] = defaultdict(int)
        for _, buffer, size in written:
            if buffer.slot in outside:
                rooms[buffer.slot] = max(rooms[buffer.slot], upper(size))
        starts, self.most = {int(Slot.ARENA): 0}, arena_bytes
        for slot, room in rooms.items():
            starts[slot], self.most = self.most, self.most + room

        self.claims: dict[Step | None, dict[Claim, None]] = defaultdict(dict)
        """By the step after which their sizes are known and they are sure to be written."""
        for known, buffer, size in written:
            self.claims[known][Claim(starts[buffer.slot] + buffer.offset, size)] = None
        self.varies = not all(isinstance(size, int) for *_, size in written)

    def _written(self, method: Method) -> Iterator[tuple[Step | None, Buffer, Index]]:
        assigned: dict[int, int] = {}
        block_start = -1
        for position, step in enumerate(method.steps):
            if isinstance(step, Return):
                return
            if isinstance(step, Label | Jump):
                block_start = position
            elif isinstance(step, Assign):
                assigned[step.symbol.slot] = position
            for tensor, count in self._elements(step):
                slots = (each.slot for each in free(count) if isinstance(each, Symbol))
                known = max([block_start, *(assigned.get(slot, -1) for slot in slots)])
                if tensor.place:
                    size = count * tensor.dtype.itemsize
                    yield (method.steps[known] if known >= 0 else None), tensor.place.buffer, size

    def _elements(self, step: Step) -> Iterator[tuple[Tensor, Index]]:
        """Each tensor that a step writes, and how many of its elements."""
        if isinstance(step, FusionGroup):
            yield from ((each, each.count) for each in step.whole)
        elif isinstance(step, Store):
            for value, to, corner in zip(step.tensors, step.variables, step.corners, strict=True):
                # A loop that stores a row will store them all.
                sizes = zip(value.shape, to.shape, corner, strict=True)
                yield to, prod(part if start == 0 else whole for part, whole, start in sizes)
        elif isinstance(step, Tensor) and not isinstance(definition := step.definition, Given):
            is_state = step.place is not None and step.place.buffer.slot in self._states
            if is_state and isinstance(definition, Update):
                yield step, size_of(definition.formula.axes)
            else:
                yield step, step.count


class Tally:
    """Adds up claims in an entry, counting once what they share."""

    def __init__(self, function: Function, demand: Demand) -> None:
        self._function = function
        starts = sorted({claim.start for claims in demand.claims.values() for claim in claims})
        self._numbers = {start: number for number, start in enumerate(starts)}
        self._starts = Pointer.at(function.table(starts), INT64)
        self._sizes = stack_array(function, INT64, len(starts))

    def clear(self) -> None:
        with self._function.loop(0, len(self._numbers)) as number:
            self._sizes[number] = 0

    def add(self, start: int, size: Value) -> None:
        number = self._numbers[start]
        self._sizes[number] = at_least(self._sizes[number], size.astype(INT64))

    def total(self) -> Value:
        total, reach = (Variable(self._function.constant(0)) for _ in range(2))
        with self._function.loop(0, len(self._numbers)) as number:
            start = self._starts[number]
            end = start + self._sizes[number]
            total.set(total.get() + at_least(end - at_least(start, reach.get()), 0))
            reach.set(at_least(reach.get(), end))
        return total.get()
