"""Values that branches and loops assign more than once, and that therefore live in memory."""

from collections.abc import Callable
from typing import Any

from rushlight.compiler.dtypes import INT64, DType
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import Index, maximum
from rushlight.compiler.graph.lifting.sizes import LARGEST, Learned, Sizes
from rushlight.compiler.graph.method import Assign, Given, Shape, Store, Tensor, compute, private
from rushlight.compiler.graph.operators.conditions import (
    require,
    require_at_most,
    require_same_shape,
)
from rushlight.compiler.graph.operators.elementwise import Scalar
from rushlight.compiler.graph.operators.scalars import item
from rushlight.compiler.graph.operators.views import converted, unsqueeze


def _cell(shape: Shape, dtype: DType) -> Tensor:
    return Tensor(shape, dtype, Given(mutable=True), row_major=True)


class Variable:
    """A tensor with room for `bounds`. Reading gives its contents at that step.

    It has the shape of the first tensor written to it. An axis on which a later one differs is
    added to `varying`, and from the next attempt has its size stored beside the elements.
    """

    def __init__(
        self,
        bounds: tuple[int, ...],
        dtype: DType,
        varying: set[int],
        sizes: Sizes,
        add: Callable[..., None],
    ) -> None:
        self._bounds, self._dtype, self._varying = bounds, dtype, varying
        self._sizes, self._add = sizes, add
        self._lengths = {dim: IntegerVariable(sizes, add) for dim in sorted(varying)}
        self._elements: Tensor | None = None
        self._snapshot: tuple[int, Tensor] | None = None
        self._reserved: Shape | None = None

    def read(self) -> Tensor:
        elements = self._elements
        require(elements is not None, "a tensor is read before anything computes it")
        assert elements is not None
        if self._snapshot is None or self._snapshot[0] != self._sizes.block:
            shape = list(elements.shape)
            for dim, length in self._lengths.items():
                shape[dim] = length.read(0, self._bounds[dim])
            self._snapshot = self._sizes.block, compute(shape, self._dtype, lambda *i: elements[i])
            self._add(self._snapshot[1])
        return self._snapshot[1]

    def write(self, value: Tensor) -> None:
        self._store(value, value.shape, (0,) * value.rank)

    def reserve(self, shape: Shape) -> None:
        """Take a shape, and leave the elements to `write_row`."""
        self._reserved = shape
        self._store(None, shape, ())

    def write_row(self, row: Tensor, position: Index) -> None:
        """Set one row. Unless a shape is reserved, the first axis ends there."""
        require(row.rank + 1 == len(self._bounds), "a row is declared with another rank")
        if (shape := self._reserved) is None:
            self._vary(0)
            last: Index = self._bounds[0] - 1
            shape = (maximum(position + 1, 0), *row.shape)
        else:
            require_same_shape(row.shape, shape[1:], "a row and the rows before it")
            last = shape[0] - 1
        require(as_expr(position) >= 0, "a row cannot be stored at {}", position)
        require_at_most(position, last, "row {} is past the last, {}")
        self._store(unsqueeze(row, 0), shape, (position,) + (0,) * row.rank)

    def _vary(self, dim: int) -> None:
        if dim not in self._varying:
            self._varying.add(dim)
            self._sizes.forget()
            raise Learned

    def _store(self, part: Tensor | None, shape: Shape, corner: Shape) -> None:
        require(len(shape) == len(self._bounds), "a value is declared with another rank")
        if self._elements is None:
            room = (self._bounds[d] if d in self._varying else n for d, n in enumerate(shape))
            self._elements = _cell(tuple(room), self._dtype)
        for dim, size in enumerate(shape):
            if dim in self._varying:
                require_at_most(size, self._bounds[dim], "a size of {} is over the bound of {}")
            elif size != self._elements.shape[dim]:
                self._vary(dim)
        for dim, length in self._lengths.items():
            length.write(shape[dim])
        if part is not None:
            self._add(Store((private(converted(part, self._dtype)),), (self._elements,), (corner,)))
        self._snapshot = None


class AnyRankVariable(Variable):
    """A result that branches may give fewer axes, as `squeeze` does. It gets 1s in front."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rank = IntegerVariable(self._sizes, self._add)

    def write(self, value: Tensor) -> None:
        self.rank.write(value.rank)
        while value.rank < len(self._bounds):
            value = unsqueeze(value, 0)
        super().write(value)


class IntegerVariable:
    """An integer in a word of the context, which no kernel is needed to change."""

    def __init__(self, sizes: Sizes, add: Callable[..., None]) -> None:
        self._word, self._sizes, self._add = sizes.unchecked(), sizes, add

    def read(self, least: int = -LARGEST - 1, greatest: int = LARGEST) -> Index:
        return self._sizes.of_value(as_expr(self._word), least, greatest)

    def write(self, value: Scalar) -> None:
        self._add(Assign(as_expr(value, INT64), self._word))


class ScalarVariable:
    def __init__(self, cell: Variable, dtype: DType) -> None:
        self._cell, self._dtype = cell, dtype

    def read(self) -> Scalar:
        return as_expr(item(self._cell.read()), self._dtype)

    def write(self, value: Scalar) -> None:
        self._cell.write(compute((), self._dtype, lambda: value))
