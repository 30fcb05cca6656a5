"""Holds what an instruction computes to what the file declares."""

from collections.abc import Callable
from typing import Any

from rushlight.compiler.dtypes import INT64
from rushlight.compiler.graph.expression import Expr, Load, as_expr
from rushlight.compiler.graph.index import Index, Symbol, Symbolic, is_intricate
from rushlight.compiler.graph.lifting.frame import element_type
from rushlight.compiler.graph.lifting.overflow import keep_exact
from rushlight.compiler.graph.lifting.sizes import LARGEST, Sizes
from rushlight.compiler.graph.method import Tensor, compute, private
from rushlight.compiler.graph.operators.conditions import (
    require,
    require_equal,
    require_same_shape,
    site,
)
from rushlight.compiler.graph.operators.views import converted
from rushlight.compiler.graph.term import find
from rushlight.formats import schema
from rushlight.formats.verification import NUMBERS


class Results:
    def __init__(self, sizes: Sizes, add: Callable[..., None], has_metadata: bool) -> None:
        self._sizes, self._add, self._has_metadata = sizes, add, has_metadata

    def conformed(self, result: Any, declared: schema.KernelTypes) -> Any:
        """The result as the file declares it."""
        wanted = schema.Tensor if isinstance(result, Tensor) else NUMBERS
        require(isinstance(declared, wanted), "its result is of another kind")
        if not isinstance(declared, schema.Tensor):
            return self._number(result)
        if declared.shape_dynamism == schema.TensorShapeDynamism.STATIC:
            require_same_shape(result.shape, declared.sizes, "the result and its declaration")
        require(result.rank == len(declared.sizes), "its result is declared with another rank")
        shape = tuple(map(self._bounded, result.shape, declared.sizes, strict=True))
        if shape != result.shape:
            result = compute(shape, result.dtype, lambda *i, whole=result: whole[i])
        result = converted(result, element_type(declared))
        self._add(result)
        return result

    def _number(self, result: Any) -> Any:
        """One that has grown intricate is computed here, so that no chain grows without end."""
        if isinstance(result, int):
            require(-LARGEST - 1 <= result <= LARGEST, "its result does not fit in 64 bits")
        elif isinstance(result, Symbolic) and is_intricate(result):
            keep_exact(self._sizes, result)
            result = as_expr(result)
        if isinstance(result, Expr) and result.dtype == INT64:
            return site.get().size(result, -LARGEST - 1, LARGEST)
        if isinstance(result, Expr) and is_intricate(result):
            result = private(compute((), result.dtype, lambda value=result: value))[()]
        self._add(*(load.tensor for load in find(Load, result)))
        return result

    def _bounded(self, size: Index, bound: int) -> Index:
        if bound == 1 and not self._has_metadata and not isinstance(size, int | Symbol):
            # Without our metadata every axis may be empty, so `x[:, :1]` would not broadcast.
            require_equal(size, 1, "a size and its declaration")
            return 1
        size = self._sizes.within(size, bound)
        return site.get().size(as_expr(size), 0, bound) if is_intricate(size) else size
