"""Marks in an entry, for `rushlight profile`. Each records the time and the work just done."""

from collections.abc import Iterable

from llvmlite import ir

from rushlight.compiler.artifact import Mark
from rushlight.compiler.dtypes import INT32, INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, stack_array
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.expression import Load
from rushlight.compiler.graph.index import Axis, Index, minimum, size_of, total
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.term import find
from rushlight.compiler.target import Target


def nanoseconds(function: Function) -> Value:
    """Python's own clock, which needs no GIL and is on every system."""
    function.call("PyTime_PerfCounterRaw", time := stack_array(function, INT64, 1), returns=INT32)
    return time[0]


def add_marker(module: ir.Module, target: Target) -> Function:
    """(the trace's two words, span, multiply-adds, bytes): append a `Mark` if there is room."""
    function = Function(module, target, "mark", 4)
    trace, *facts = function.parameters
    cursor, end = Pointer.at(trace, INT64), Pointer.at(trace, INT64)[1]
    with function.when(cursor[0] < end):
        mark = Pointer.at(cursor[0], INT64)
        mark[Mark.SPAN], mark[Mark.MULTIPLY_ADDS], mark[Mark.BYTES] = facts
        mark[Mark.NANOSECONDS] = nanoseconds(function)
        cursor[0] = (mark + len(Mark)).address()
    function.finish()
    return function


def weights_read(operands: Iterable[Tensor]) -> int:
    return sum(b.size for b in {t.place.buffer for t in operands if t.constant and t.place})


def bytes_moved(result: Tensor) -> Index:
    """What a kernel must read and write, counting each element once."""
    formula = result.looped
    if formula is None:
        return total(each.count * each.dtype.itemsize for each in (result, *result.operands))
    reach: dict[Tensor, set[Axis]] = {result: set(formula.axes)}
    for load in find(Load, formula.body):
        reach.setdefault(load.tensor, set()).update(a for a in load.free if isinstance(a, Axis))
    return total(
        minimum(size_of(axes), tensor.count) * tensor.dtype.itemsize
        for tensor, axes in reach.items()
    )
