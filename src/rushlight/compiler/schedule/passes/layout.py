"""Gives each tensor its strides, and a buffer of its own or a place inside another tensor."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.expression import CONTRACTIONS, Load
from rushlight.compiler.graph.index import (
    Axis,
    Quotient,
    Symbol,
    dense_strides,
    offset_of,
    terms_of,
    upper,
)
from rushlight.compiler.graph.method import (
    Assembly,
    Assign,
    Buffer,
    Formula,
    Method,
    Place,
    Stored,
    Tensor,
    Update,
)
from rushlight.compiler.graph.strides import by_stride
from rushlight.compiler.graph.term import free
from rushlight.errors import UnsupportedError

_MOST_BYTES = 1 << 44

Order = tuple[int, ...]
"""Dimensions, outermost in memory first."""


def lay_out(methods: list[Method], prepare: Method) -> None:
    orders: dict[Tensor, Order] = {}
    for method in (prepare, *methods):
        for tensor in method.tensors:
            orders[tensor] = _natural_order(tensor, orders)
    uses = Counter(each for m in (prepare, *methods) for step in m.steps for each in step.operands)
    for method in (*methods, prepare):
        _Placement(method, orders, uses).run()


def _natural_order(tensor: Tensor, orders: dict[Tensor, Order]) -> Order:
    """The order in which the tensor is quickest to compute."""
    definition = tensor.definition
    if not tensor.row_major:
        if isinstance(definition, Update):
            return orders[definition.base]
        if isinstance(definition, Assembly):
            return orders[definition.main_piece]
        if isinstance(definition, Formula):
            return _written_order(definition, _loop_order(definition, orders))
    return tuple(range(tensor.rank))


def _loop_order(formula: Formula, orders: dict[Tensor, Order]) -> Sequence[Axis]:
    """Contractions run in the order of their axes; anything else follows its largest operand."""
    if not formula.loads or any(each.reducer in CONTRACTIONS for each in formula.reductions):
        return formula.axes
    load = max(formula.loads, key=lambda each: (len(each.free), upper(each.tensor.count)))
    strides = dense_strides(load.tensor.shape, orders[load.tensor])
    return by_stride(formula.axes, offset_of(load.indices, strides))


def _written_order(formula: Formula, loops: Sequence[Axis]) -> Order:
    def movement(dim: int) -> tuple[int, int]:
        """The innermost loop that moves the index, and how seldom it does."""
        index = formula.index[dim]
        position = max((n for n, axis in enumerate(loops) if axis in free(index)), default=-1)
        atoms = [atom for monomial in terms_of(index) for atom in monomial]
        moving = [atom for atom in atoms if position >= 0 and loops[position] in atom.free]
        periods = (upper(atom.args[1]) if isinstance(atom, Quotient) else 1 for atom in moving)
        return position, -min(periods, default=1)

    return tuple(sorted(range(len(formula.index)), key=movement))


class _Placement:
    """Works backwards, so that a container has its place before its contents."""

    def __init__(self, method: Method, orders: dict[Tensor, Order], uses: Counter[Tensor]) -> None:
        self._method, self._orders, self._uses = method, orders, uses
        self._regions = method.regions()
        self._positions = {step: position for position, step in enumerate(method.steps)}
        self._assignments = defaultdict[int, list[int]](list)
        """By the slot of each symbol, the positions of the steps that give it a value."""
        for step, position in self._positions.items():
            if isinstance(step, Assign):
                self._assignments[step.symbol.slot].append(position)
        self._overwritten: set[Tensor] = set()
        """Tensors whose memory an update will change."""

    def run(self) -> None:
        for step in reversed(self._method.steps):
            if isinstance(step, Tensor):
                self._place(step)
            else:
                for written in step.written:
                    self._place(written)

    def _place(self, tensor: Tensor) -> None:
        definition = tensor.definition
        if tensor.most_bytes > _MOST_BYTES:
            raise UnsupportedError(
                f"{tensor.origin}: a tensor may need {tensor.most_bytes:.1e} bytes; "
                "give the sizes that it depends on an upper bound"
            )
        if tensor.place is None:
            stored = isinstance(definition, Stored)
            buffer = Buffer(self._method.new_slot() if stored else Slot.ARENA, tensor.most_bytes)
            tensor.place = Place(buffer, 0, dense_strides(tensor.shape, self._orders.get(tensor)))
        place = tensor.place
        if isinstance(definition, Update):
            definition.base.place = place
            self._overwritten.add(definition.base)
        elif isinstance(definition, Assembly):
            for piece, corner in zip(definition.operands, definition.corners, strict=True):
                piece.place = place._replace(offset=place.offset + offset_of(corner, place.strides))
            if tensor in self._overwritten:
                self._overwritten.update(definition.operands)
        elif isinstance(definition, Formula) and tensor.private:
            self._spare_copy(tensor, definition, place)

    def _spare_copy(self, copy: Tensor, formula: Formula, place: Place) -> None:
        """Have the source of a plain copy computed where the copy would lie."""
        load = formula.body
        if not isinstance(load, Load):
            return
        source = load.tensor
        computed = isinstance(source.definition, Formula | Assembly | Update)
        if not computed or source.place or source.row_major or source.constant != copy.constant:
            return
        moving = [
            (index, size)
            for index, size in zip(load.indices, source.shape, strict=True)
            if size != 1
        ]
        if Counter(moving) != Counter((axis, axis.extent) for axis in formula.axes):
            return
        if self._is_known_too_late(place, source, copy):
            return
        if copy in self._overwritten:
            if self._uses[source] > 1 or self._regions[source] != self._regions[copy]:
                return
            self._overwritten.add(source)
        stride_of = dict(zip(formula.index, place.strides, strict=True))
        strides = tuple(stride_of.get(index, 0) for index in load.indices)
        steps = [upper(strides[dim]) for dim in self._orders[source] if source.shape[dim] != 1]
        if steps == sorted(steps, reverse=True):
            source.place = place._replace(strides=strides)
            copy.definition = Assembly((source,), ())

    def _is_known_too_late(self, place: Place, source: Tensor, copy: Tensor) -> bool:
        """Whether the place depends on a size that arrives after work on the source has begun."""
        variables = (each for index in (place.offset, *place.strides) for each in free(index))
        slots = {each.slot for each in variables if isinstance(each, Symbol)}
        arrivals = [position for slot in slots for position in self._assignments[slot]]
        if not arrivals:
            return False
        start, end = self._first_write(source), self._positions[copy]
        return any(start < arrival < end for arrival in arrivals)

    def _first_write(self, tensor: Tensor) -> int:
        """The position of the earliest step that writes the tensor's memory."""
        first, pending = self._positions[tensor], [tensor]
        while pending:
            part = pending.pop()
            first = min(first, self._positions[part])
            if isinstance(part.definition, Assembly):
                pending.extend(part.operands)
            elif isinstance(part.definition, Update):
                pending.append(part.definition.base)
        return first
