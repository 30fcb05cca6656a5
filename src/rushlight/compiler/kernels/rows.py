"""Runs a serial routine on each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rushlight.compiler.ir.expression import as_expr
from rushlight.compiler.ir.index import Axis, Index, Symbolic, product
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.nest import Read
from rushlight.compiler.language.memory import Pointer


class RowCall(NamedTuple):
    function: Callable[..., None]
    axes: tuple[Axis, ...]
    rows: tuple[Read, ...]
    """The first element of the result's row, then of each operand's."""
    length: Index
    arguments: tuple[Any, ...]


class Rows(Kernel):
    def __init__(self, call: RowCall) -> None:
        self._call = call
        self.name = call.function.__name__.strip("_")
        self.tasks = [axis.extent for axis in call.axes]
        self.work = product(self.tasks) * call.length * 8

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        point = dict(zip(self._call.axes, task, strict=True))
        self._call.function(
            *(code.pointer(substitute(row, point)) for row in self._call.rows),
            *(
                code.value(as_expr(a)) if isinstance(a, int | Symbolic) else a
                for a in self._call.arguments
            ),
        )
