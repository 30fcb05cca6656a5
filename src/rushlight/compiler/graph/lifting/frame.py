"""What each of a plan's values holds as its instructions go by."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from rushlight.compiler.artifact import Source, State
from rushlight.compiler.dtypes import DType
from rushlight.compiler.graph.index import dense_strides
from rushlight.compiler.graph.lifting.paths import Paths
from rushlight.compiler.graph.lifting.sizes import Sizes
from rushlight.compiler.graph.lifting.variables import IntegerVariable, ScalarVariable, Variable
from rushlight.compiler.graph.method import (
    Buffer,
    Given,
    Method,
    Place,
    Shape,
    Store,
    Stored,
    Tensor,
    compute,
    private,
)
from rushlight.compiler.graph.operators.conditions import Refusal, require
from rushlight.compiler.graph.operators.elementwise import supported
from rushlight.compiler.graph.operators.views import permute, reshape
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import ScalarType, byte_size, numpy_dtype

Location = tuple[int, int]


def element_type(declared: schema.Tensor) -> DType:
    return supported(numpy_dtype(declared.scalar_type))


def outside(shape: Shape, dtype: DType, slot: int) -> Tensor:
    """Row-major elements at the address in `slot`."""
    place = Place(Buffer(slot), 0, dense_strides(shape))
    return Tensor(shape, dtype, Given(), row_major=True, place=place)


def _location(declared: schema.Tensor) -> Location | None:
    """Empty tensors take no memory, so their offsets say nothing."""
    where = declared.allocation_info
    return None if where is None or 0 in declared.sizes else (where.memory_id, where.memory_offset)


def _in_logical_order(stored: Tensor, declared: schema.Tensor) -> Tensor:
    return permute(stored, [declared.dim_order.index(dim) for dim in range(stored.rank)])


class _Initial(NamedTuple):
    """State, as it is when the method starts. Only the method's last step changes it."""

    storage: Tensor
    declared: schema.Tensor

    def read(self) -> Tensor:
        return _in_logical_order(self.storage, self.declared)


class Frame:
    """Planned tensors are tracked by address: two at one address are views of each other, and one
    that is read before anything writes there is state."""

    def __init__(
        self,
        file: ProgramFile,
        plan: schema.ExecutionPlan,
        method: Method,
        sizes: Sizes,
        stored: dict[Source, Tensor],
    ) -> None:
        self.declared = [value.val for value in plan.values]
        self.variables: dict[int, Variable | IntegerVariable | ScalarVariable] = {}
        self._file = file
        self._method, self._sizes = method, sizes
        self._stored = stored
        self.paths = Paths()
        self._when_written: dict[int | Location, int] = {}
        """For a value or an address, the fact that holds once it has its contents."""
        self._variable_facts: dict[int, int] = defaultdict(self.paths.new_fact)
        self._written: dict[int, Any] = {}
        self._memory: dict[Location, Tensor | Variable | _Initial] = {}
        self._unread: set[Location] = set()
        self._states: dict[Location, _Initial] = {}

    def write(self, number: int, value: Any) -> None:
        if number in self.variables:
            self.variables[number].write(value)
        self.note_written(number, self.variables.get(number, value))

    def note_written(self, number: int, value: Any) -> None:
        fact = self._variable_facts[number] if number in self.variables else self.paths.here
        self.paths.mark(fact)
        self._written[number], self._when_written[number] = value, fact
        declared = self.declared[number]
        if isinstance(declared, schema.Tensor) and (location := _location(declared)):
            self._memory[location], self._when_written[location] = value, fact
            self._unread.add(location)

    def _require_on_every_path(self, place: int | Location) -> None:
        if place in self._when_written:
            self.paths.require_passed(self._when_written[place])

    def has_initial_value(self, number: int) -> bool:
        declared = self.declared[number]
        if not isinstance(declared, schema.Tensor):
            return True
        named = declared.extra_tensor_info and declared.extra_tensor_info.fully_qualified_name
        return bool(named or declared.data_buffer_idx)

    def is_written(self, number: int) -> bool:
        return number in self._written

    def read(self, number: int) -> Any:
        self._require_on_every_path(number)
        if number in self.variables and number in self._written:
            return self.variables[number].read()
        match declared := self.declared[number]:
            case schema.Tensor():
                return self._read_tensor(number, declared)
            case _ if number in self._written:
                return self._sizes.narrowed(self._written[number])
            case schema.IntList(items) | schema.TensorList(items):
                return [self.read(item) for item in items]
            case schema.OptionalTensorList(items):
                return [None if item == -1 else self.read(item) for item in items]
            case schema.DoubleList(items) | schema.BoolList(items):
                return list(items)
            case schema.Int(value) | schema.Bool(value) | schema.Double(value):
                return value
            case schema.String(value):
                return value
        return None

    def members(self, number: int) -> list[int]:
        """The tensors of a list, or the value itself."""
        declared = self.declared[number]
        if isinstance(declared, schema.TensorList | schema.OptionalTensorList):
            return declared.items
        return [number]

    def address(self, number: int) -> object:
        """Equal for a tensor and its static views."""
        declared = self.declared[number]
        if isinstance(declared, schema.Tensor) and (location := _location(declared)):
            return location, byte_size(declared.scalar_type, declared.sizes)
        return number

    def is_blank(self, number: int, read_later: bool) -> bool:
        """Whether a value is a tensor that is still to be computed, and not a view or state."""
        declared = self.declared[number]
        if self.has_initial_value(number) or number in self._written:
            return False
        assert isinstance(declared, schema.Tensor)
        if (location := _location(declared)) in self._states:
            return False
        fact = self._when_written.get(location or number)
        is_held = location in self._memory and (fact is None or self.paths.holds(fact))
        there = self._contents(location) if location and is_held else None
        if there is None or there.most_bytes != byte_size(declared.scalar_type, declared.sizes):
            return True
        return read_later and location not in self._unread

    def _read_tensor(self, number: int, declared: schema.Tensor) -> Tensor:
        location, own = _location(declared), self._written.get(number)
        if location is None:
            return self._constant(declared) if own is None else own
        if location not in self._memory:
            self._memory[location] = self._state(location, declared)
        self._unread.discard(location)
        there = self._contents(location)
        if there.dtype != element_type(declared):
            raise Refusal(f"a {there.dtype} tensor is read as {element_type(declared)}")
        return reshape(there, declared.sizes if own is None else own.shape)

    def _contents(self, location: Location) -> Tensor:
        self._require_on_every_path(location)
        there = self._memory[location]
        return there if isinstance(there, Tensor) else there.read()

    def _source(self, declared: schema.Tensor) -> Source | None:
        span, key = self._file.tensor_span(declared), declared.external_key
        if span is None and key is None:
            return None
        size = byte_size(declared.scalar_type, declared.sizes)
        layout = int(declared.scalar_type), tuple(declared.sizes), tuple(declared.dim_order)
        return Source(key, span.offset if span else 0, size, *layout)

    def _constant(self, declared: schema.Tensor) -> Tensor:
        dtype, source = element_type(declared), self._source(declared)
        if 0 in declared.sizes:
            return compute(declared.sizes, dtype, lambda *i: 0)
        if source is None:
            raise Refusal("a tensor is read before anything computes it")
        return _in_logical_order(self.stored(source), declared)

    def stored(self, source: Source) -> Tensor:
        """A constant, with its dimensions in memory order. All methods get the same tensor."""
        dtype = numpy_dtype(ScalarType(source.scalar_type))
        shape = tuple(source.sizes[dim] for dim in source.dim_order)
        if source.key is None and source.size == dtype.itemsize:
            number = np.frombuffer(self._file.data, dtype, 1, source.offset).item()
            return compute(shape, dtype, lambda *i: number)
        if source not in self._stored:
            self._stored[source] = Tensor(shape, dtype, Stored(source), row_major=True)
        return self._stored[source]

    def _state(self, location: Location, declared: schema.Tensor) -> _Initial:
        slot = self._method.new_slot()
        shape = tuple(declared.sizes[dim] for dim in declared.dim_order)
        storage = outside(shape, element_type(declared), slot)
        name = declared.extra_tensor_info and declared.extra_tensor_info.fully_qualified_name
        state = State(name or None, slot, *location, storage.most_bytes, self._source(declared))
        self._method.states.append(state)
        return self._states.setdefault(location, _Initial(storage, declared))

    def write_back(self) -> Store:
        """The step that makes the changes to state last."""
        values, storages = [], []
        for location, initial in self._states.items():
            if self._memory[location] is not initial:
                final = reshape(self._contents(location), initial.declared.sizes)
                require(final.dtype == initial.storage.dtype, "the type of a state changes")
                values.append(private(permute(final, initial.declared.dim_order)))
                storages.append(initial.storage)
        return Store(tuple(values), tuple(storages), tuple((0,) * each.rank for each in values))
