"""Values that branches and loops assign more than once, and that therefore live in memory."""

from collections.abc import Callable

from rushlight.compiler.dtypes import INT64, DType
from rushlight.compiler.ir.expression import as_expr
from rushlight.compiler.ir.graph import Given, Shape, Store, Tensor, compute, private
from rushlight.compiler.ir.index import Index, maximum
from rushlight.compiler.lifting.sizes import LARGEST, Learned, Sizes
from rushlight.compiler.operators.conditions import require, require_at_most
from rushlight.compiler.operators.elementwise import Scalar
from rushlight.compiler.operators.scalars import item
from rushlight.compiler.operators.views import converted, unsqueeze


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
        self._lengths = {dim: _cell((), INT64) for dim in sorted(varying)}
        self._elements: Tensor | None = None
        self._snapshot: tuple[int, Tensor] | None = None

    def read(self) -> Tensor:
        elements = self._elements
        require(elements is not None, "a tensor is read before anything computes it")
        assert elements is not None
        if self._snapshot is None or self._snapshot[0] != self._sizes.block:
            shape = list(elements.shape)
            for dim, length in self._lengths.items():
                shape[dim] = self._sizes.of_value(length[()], 0, self._bounds[dim])
            self._snapshot = self._sizes.block, compute(shape, self._dtype, lambda *i: elements[i])
            self._add(self._snapshot[1])
        return self._snapshot[1]

    def write(self, value: Tensor) -> None:
        self._store(value, value.shape, (0,) * value.rank)

    def write_row(self, row: Tensor, position: Index) -> None:
        """Set one row, and end the first axis there."""
        self._vary(0)
        require(as_expr(position) >= 0, "a row cannot be stored at {}", position)
        require_at_most(position, self._bounds[0] - 1, "row {} is past the last, {}")
        shape = (maximum(position + 1, 0), *row.shape)
        self._store(unsqueeze(row, 0), shape, (position,) + (0,) * row.rank)

    def _vary(self, dim: int) -> None:
        if dim not in self._varying:
            self._varying.add(dim)
            self._sizes.forget()
            raise Learned

    def _store(self, part: Tensor, shape: Shape, corner: Shape) -> None:
        require(len(shape) == len(self._bounds), "a value is declared with another rank")
        if self._elements is None:
            room = (self._bounds[d] if d in self._varying else n for d, n in enumerate(shape))
            self._elements = _cell(tuple(room), self._dtype)
        for dim, size in enumerate(shape):
            if dim in self._varying:
                require_at_most(size, self._bounds[dim], "a size of {} is over the bound of {}")
            elif size != self._elements.shape[dim]:
                self._vary(dim)
        lengths = [compute((), INT64, lambda size=shape[dim]: size) for dim in self._lengths]
        values = tuple(private(each) for each in (converted(part, self._dtype), *lengths))
        cells = (self._elements, *self._lengths.values())
        self._add(Store(values, cells, (corner, *[()] * len(lengths))))
        self._snapshot = None


class ScalarVariable:
    def __init__(self, cell: Variable, dtype: DType, sizes: Sizes) -> None:
        self._cell, self._dtype, self._sizes = cell, dtype, sizes

    def read(self) -> Scalar:
        value = as_expr(item(self._cell.read()), self._dtype)
        return self._sizes.of_value(value, -LARGEST - 1, LARGEST) if self._dtype == INT64 else value

    def write(self, value: Scalar) -> None:
        self._cell.write(compute((), self._dtype, lambda: value))
