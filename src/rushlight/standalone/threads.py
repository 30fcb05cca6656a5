"""Starts and stops an instance's own pool, in memory that the caller gives."""

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT64, UINT8
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.pool import add_pool
from rushlight.compiler.support import LINE, MOST_THREADS, Pool, Worker
from rushlight.standalone.bytewise import clear
from rushlight.standalone.functions import Functions, unsigned
from rushlight.standalone.instance import Layout
from rushlight.standalone.interface import Status
from rushlight.standalone.system_threads import Word, system_thread

_RECORD_WORDS = 2 * LINE


def thread_bytes(layout: Layout) -> tuple[int, int]:
    """The memory that a pool takes, and what each thread adds: its line, record and scratch."""
    return 8 * (Pool.WORKERS + LINE), 8 * (LINE + _RECORD_WORDS) + layout.scratch_bytes


def add_threads(functions: Functions) -> None:
    def helper(name: str) -> Function:
        return Function(functions.module, functions.target, name, 1)

    parallel, work = add_pool(functions.module, functions.target, public=False)
    wait, wake, serve = _wait(helper("wait")), _wake(helper("wake")), _serve(helper("serve"), work)
    stop = _stop(functions, wake)

    function, (fixed, each) = functions.exported("start_threads", 4), thread_bytes(functions.layout)
    address, count, memory, size = function.parameters
    instance = functions.ready(function)
    text = f"there must be from 1 to {MOST_THREADS} threads, not "
    functions.fail(instance, (count < 1) | (count > MOST_THREADS), Status.WRONG_SIZE, text, count)
    functions.fail(instance, memory.eq(0), Status.NULL_POINTER, "the threads' memory is null")
    needed = fixed + count * each
    short = unsigned(size) < unsigned(needed)
    parts = "the threads need ", needed, " bytes, but have ", size
    functions.fail(instance, short, Status.WRONG_SIZE, *parts)
    function.call(stop, address)
    clear(Pointer.at(memory, UINT8), needed)

    pool, context = Pointer.at((memory + (8 * LINE - 1)) & -8 * LINE, INT64), instance.context
    records = pool + Pool.WORKERS + count * LINE
    pool[Pool.WAIT], pool[Pool.WAKE] = function.address_of(wait), function.address_of(wake)
    context[Slot.POOL], context[Slot.PARALLEL] = pool.address(), function.address_of(parallel)
    context[Slot.SCRATCH] = (records + count * _RECORD_WORDS).address()
    with function.loop(1, count) as number:
        record = records + number * _RECORD_WORDS
        record[Word.POOL], record[Word.NUMBER] = pool.address(), number
        pool[Pool.WORKERS + number * LINE + Worker.LOCK] = record.address()
        error = system_thread(record).start(function.address_of(serve))
        with function.when(error.ne(0)):
            function.call(stop, address)
        text = "the system refused to start a thread, with error "
        functions.fail(instance, error.ne(0), Status.NO_THREADS, text, error)
        context[Slot.THREADS] = number + 1
    function.finish()


def _wait(function: Function) -> Function:
    record = Pointer.at(function.parameters[0], INT64)
    thread = system_thread(record)
    thread.lock()
    with function.forever() as woken:
        with function.when(record[Word.WOKEN].ne(0)):
            function.jump(woken)
        thread.sleep()
    record[Word.WOKEN] = 0
    thread.unlock()
    function.finish()
    return function


def _wake(function: Function) -> Function:
    record = Pointer.at(function.parameters[0], INT64)
    thread = system_thread(record)
    thread.lock()
    record[Word.WOKEN] = 1
    thread.signal()
    thread.unlock()
    function.finish()
    return function


def _serve(function: Function, work: Function) -> Function:
    record = Pointer.at(function.parameters[0], INT64)
    function.finish(function.call(work, record[Word.POOL], record[Word.NUMBER]))
    return function


def _stop(functions: Functions, wake: Function) -> Function:
    function = functions.exported("stop_threads", 1)
    instance = functions.ready(function)
    context = instance.context
    pool = Pointer.at(context[Slot.POOL], INT64)
    with function.loop(1, context[Slot.THREADS]) as number:
        (pool + Pool.STOP).atomic("xchg", 1)
        record = Pointer.at(pool[Pool.WORKERS + number * LINE + Worker.LOCK], INT64)
        function.call(wake, record.address())
        system_thread(record).join()
    context[Slot.THREADS], context[Slot.SCRATCH] = 1, instance.address(functions.layout.scratch)
    function.finish()
    return function
