"""How a running method gets back to Python: for signal handlers, and for callbacks.

If Python raises, the exception stays set while the method undoes its work. The bridge passes it on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT32, INT64, UINT32
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.tracing import nanoseconds
from rushlight.compiler.support import CALL_BACK, POLL, Host, Pool
from rushlight.compiler.target import Target

_PERIOD = 100_000_000
"""Nanoseconds between runs of the handlers. Each may wait 5 ms for another thread's GIL."""


def add_interpreter_calls(module: ir.Module, target: Target) -> None:
    _poll(Function(module, target, POLL, 1, public=True))
    _call_back(Function(module, target, CALL_BACK, 2, public=True))


@contextmanager
def _holding_gil(function: Function) -> Iterator[None]:
    before = function.call("PyGILState_Ensure", returns=INT32)
    yield
    function.call("PyGILState_Release", before)


def _poll(function: Function) -> None:
    """(context): run the signal handlers if it is time to, and give 1 once one has raised."""
    context = Pointer.at(function.parameters[0], INT64)
    host, pool = (Pointer.at(context[slot], INT64) for slot in (Slot.HOST, Slot.POOL))
    unsigned_long = UINT32 if function.target.is_windows else INT64
    thread = function.call("PyThread_get_thread_ident", returns=unsigned_long).astype(INT64)
    with function.when(thread.eq(pool[Pool.MAIN_THREAD]) & host[Host.RAISED].eq(0)):
        now = nanoseconds(function)
        with function.when(host[Host.DUE].eq(0)):
            host[Host.DUE] = now + _PERIOD
        with function.when(now >= host[Host.DUE]):
            with _holding_gil(function):
                status = function.call("PyErr_CheckSignals", returns=INT32)
            (host + Host.RAISED).atomic("xchg", status.ne(0).astype(INT64))
            host[Host.DUE], host[Host.IS_LONG] = nanoseconds(function) + _PERIOD, 1
    function.finish((host + Host.RAISED).atomic_load())


def _call_back(function: Function) -> None:
    """(host, number): call the dispatcher, and give 1 if it raises.

    Through ctypes, a signal handler's exception would be lost if it came as the dispatcher starts.
    """
    address, number = function.parameters
    dispatcher = Pointer.at(address, INT64)[Host.DISPATCHER]
    with _holding_gil(function):
        argument = function.call("PyLong_FromLongLong", number, returns=INT64)
        result = function.call("PyObject_CallOneArg", dispatcher, argument, returns=INT64)
        for each in (argument, result):
            function.call("Py_DecRef", each)
    function.finish(result.eq(0).astype(INT64))
