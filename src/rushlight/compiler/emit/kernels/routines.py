"""Runs a serial routine on each row."""

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import CpuKernel
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import Index, Symbolic, prod
from rushlight.compiler.graph.primitives import language
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.kernel import RowCall


class Rows(CpuKernel):
    def __init__(self, call: RowCall) -> None:
        self._call = call
        self.name = call.function.__name__.strip("_")
        self.tasks = [axis.extent for axis in call.axes]
        self.work = prod(self.tasks) * call.length * 8

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        point = dict(zip(self._call.axes, task, strict=True))
        rows: list[language.Pointer] = [code.pointer(substitute(r, point)) for r in self._call.rows]
        self._call.function(
            *rows,
            *(
                code.value(as_expr(a)) if isinstance(a, int | Symbolic) else a
                for a in self._call.arguments
            ),
        )
