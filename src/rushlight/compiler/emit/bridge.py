"""A CPython built-in that checks NumPy arrays and calls a method, with the GIL released.

It is several times quicker than ctypes, which matters for models that take microseconds.
"""

from enum import IntEnum
from functools import partial

from llvmlite import ir

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT32, INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.emit.pacing import add_pacing
from rushlight.compiler.emit.tracing import nanoseconds
from rushlight.compiler.support import BRIDGE, MISMATCH, Bridge
from rushlight.compiler.target import Target

_HEADER = object.__basicsize__ // 8
_ROW_MAJOR_AND_ALIGNED = 0x101
_MIXER = 1_000_003


class _Array(IntEnum):
    """The words of NumPy's array object, which its C interface fixes."""

    TYPE = _HEADER - 1
    DATA = _HEADER
    RANK = _HEADER + 1
    SHAPE = _HEADER + 2
    DTYPE = _HEADER + 5
    FLAGS = _HEADER + 6


def add_bridge(module: ir.Module, target: Target) -> None:
    """The function is `METH_FASTCALL`, and its `self` is an array laid out as `Bridge` says."""
    function = Function(module, target, BRIDGE, 3, public=True)
    owner, arguments, count = function.parameters
    description = Pointer.at(Pointer.at(owner, INT64)[_Array.DATA], INT64)
    context = Pointer.at(description[Bridge.CONTEXT], INT64)

    def answer(status: Value | int) -> None:
        function.finish(function.call("PyLong_FromLongLong", status, returns=INT64))

    def expect(condition: Value) -> None:
        with function.when(~condition):
            answer(MISMATCH)

    expect(count.eq(description[Bridge.COUNT]))
    cursor = Variable(function.constant(int(Bridge.ARGUMENTS)))
    shapes = Variable(function.constant(0))
    with function.loop(0, count) as number:
        array = Pointer.at(Pointer.at(arguments, INT64)[number], INT64)
        expect(array[_Array.TYPE].eq(description[Bridge.ARRAY_TYPE]))
        wanted = description + cursor.get()
        rank, flags = (
            (array + n).cast(INT32)[0].astype(INT64) for n in (_Array.RANK, _Array.FLAGS)
        )
        expect(array[_Array.DTYPE].eq(wanted[0]) & rank.eq(wanted[2]))
        expect((flags & _ROW_MAJOR_AND_ALIGNED).eq(_ROW_MAJOR_AND_ALIGNED))
        context[wanted[1]] = array[_Array.DATA]
        with function.loop(0, rank) as axis:
            size, fixed = Pointer.at(array[_Array.SHAPE], INT64)[axis], wanted[axis + 3]
            expect((fixed < 0) | size.eq(fixed))
            with function.when(fixed < 0):
                context[-fixed] = size
                shapes.set(shapes.get() * _MIXER + size)
        cursor.set(cursor.get() + rank + 3)
    thread = function.call("PyEval_SaveThread", returns=INT64)
    status = _paced_call(function, description, context, shapes.get())
    function.call("PyEval_RestoreThread", thread)
    with (
        function.when(status.ne(0)),
        function.when(function.call("PyErr_Occurred", returns=INT64).ne(0)),
    ):
        function.finish(0)
    answer(status)


def _paced_call(function: Function, description: Pointer, context: Pointer, shapes: Value) -> Value:
    choose, learn, alone = add_pacing(function.module, function.target)
    pace, parallel = description[Bridge.PACE], context[Slot.PARALLEL]
    now = partial(nanoseconds, function)
    with function.when(pace.ne(0)), function.when(function.call(choose, pace, now(), shapes).ne(0)):
        context[Slot.PARALLEL] = function.address_of(alone)
    status = function.call(description[Bridge.ENTRY], context, returns=INT64)
    with function.when(pace.ne(0)):
        function.call(learn, pace, now())
        context[Slot.PARALLEL] = parallel
    return status
