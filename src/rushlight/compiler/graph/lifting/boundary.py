"""Tensors that cross between generated code and its surroundings, and their ports."""

from typing import Any

from rushlight.compiler.artifact import Port, Problem
from rushlight.compiler.dtypes import INT64, DType
from rushlight.compiler.graph.expression import Expr, as_expr
from rushlight.compiler.graph.index import Index, Symbol, Symbolic, dense_strides, lower, upper
from rushlight.compiler.graph.lifting.frame import element_type, outside
from rushlight.compiler.graph.lifting.sizes import Sizes
from rushlight.compiler.graph.method import Buffer, Method, Place, Shape, Tensor, compute, private
from rushlight.formats import schema
from rushlight.formats.metadata import Extent, Range


class Boundary:
    def __init__(self, method: Method, sizes: Sizes, ranges: dict[str, Range]) -> None:
        self._method = method
        self._sizes = sizes
        self._ranges = ranges
        self._named: dict[str, Index] = {}

    def arriving(
        self,
        name: str,
        declared: schema.Tensor,
        subject: Problem,
        extents: list[int | Extent] | None = None,
    ) -> tuple[Tensor, Port]:
        """A tensor that the outside fills. Without `extents`, any axis of a dynamic one varies."""
        varies = declared.shape_dynamism != schema.TensorShapeDynamism.STATIC
        shape: list[Index] = []
        size_slots: list[int | None] = []
        for axis, bound in enumerate(declared.sizes):
            extent = extents[axis] if extents else None if varies and bound > 1 else bound
            if isinstance(extent, int):
                shape.append(extent)
                size_slots.append(None)
                continue
            given = self._sizes.unchecked()
            size_slots.append(given.slot)
            what = subject._replace(text=(f"{subject.text[0]} has size ", f" on axis {axis}"))
            if extent is None:
                shape.append(self._sizes.define(given, 0, bound, what))
            else:
                shape.append(self._declared_size(given, extent, what))
        port = self._port(name, tuple(shape), element_type(declared), tuple(size_slots))
        return outside(tuple(shape), element_type(declared), port.slot), port

    def arriving_number(self, name: str, subject: Problem, extent: Extent) -> tuple[Index, Port]:
        """An integer input that may vary."""
        port = self._port(name, (), INT64, ())._replace(scalar=True)
        given = self._sizes.assigned(outside((), INT64, port.slot)[()])
        what = subject._replace(text=(f"{subject.text[0]} is ", ""))
        return self._declared_size(given, extent, what), port

    def _declared_size(self, given: Symbol, extent: Extent, what: Problem) -> Index:
        if extent.symbol in self._named:
            size = self._named[extent.symbol] * extent.scale + extent.offset
            self._sizes.confirm(given, size, what)
            return size
        limits = self._ranges[extent.symbol]
        self._named[extent.symbol] = self._sizes.define(
            given, limits.minimum, limits.maximum, what, extent.scale, extent.offset
        )
        return self._named[extent.symbol] * extent.scale + extent.offset

    def leaving(self, name: str, value: Any, sent: list[Tensor], to_caller: bool = False) -> Any:
        """The port for a value, or a list of ports for a list. Its tensors are added to `sent`."""
        if isinstance(value, list):
            return [self.leaving(name, item, sent, to_caller) for item in value]
        if isinstance(value, Expr | Symbolic):
            scalar = value if isinstance(value, Expr) else as_expr(value)
            boxed = compute((), scalar.dtype, lambda: scalar)
            return self.leaving(name, boxed, sent, to_caller)._replace(scalar=True)
        if not isinstance(value, Tensor):
            return Port(name, None, value=value)
        slots = (None if isinstance(n, int) else self._sizes.assigned(n).slot for n in value.shape)
        port = self._port(name, value.shape, value.dtype, tuple(slots))
        sent.append(private(value, row_major=True))
        if to_caller:
            sent[-1].place = Place(Buffer(port.slot), 0, dense_strides(value.shape))
        return port

    def _port(self, name: str, shape: Shape, dtype: DType, slots: tuple[int | None, ...]) -> Port:
        greatest, least = (tuple(max(bound(n), 0) for n in shape) for bound in (upper, lower))
        return Port(name, dtype.name, greatest, least, None, self._method.new_slot(), slots)
