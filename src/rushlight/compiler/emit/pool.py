"""The thread pool.

A kernel's tasks are cut into chunks, and each thread is dealt a run of them. It takes its own
from the front and then others' from the back, so neighbouring rows stay on one core and a thread
that the system has stopped delays nobody. A claim is one word: next chunk, end, thread count.
"""

from llvmlite import ir

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT32, INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, where
from rushlight.compiler.graph.primitives.maths import at_most
from rushlight.compiler.support import LINE, PARALLEL, WORK, Pool, Worker
from rushlight.compiler.target import Target

_CHUNKS_PER_THREAD = 8
_SPINS = 2000
"""Some tens of microseconds: longer than the gap between kernels, short on a shared core."""
_SPINS_PER_YIELD = 128
"""A few microseconds. A thread that gives way while idle is seldom stopped in mid-chunk."""


def add_pool(module: ir.Module, target: Target, public: bool = True) -> tuple[Function, Function]:
    """The function that runs a kernel in parallel, and the one that a worker runs."""
    drain = _drain(Function(module, target, "drain", 3))
    parallel = Function(module, target, PARALLEL, 4, public)
    work = Function(module, target, WORK, 2, public)
    _parallel(parallel, drain)
    _work(work, drain)
    return parallel, work


def _worker(pool: Pointer, number: Value) -> Pointer:
    return pool + Pool.WORKERS + number * LINE


def _fields(claim: Value) -> tuple[Value, Value, Value]:
    return claim & 0xFFFF, (claim >> 16) & 0xFFFF, claim >> 32


def _pause(function: Function, spins: Variable) -> None:
    spins.set(spins.get() + 1)
    with function.when((spins.get() % _SPINS_PER_YIELD).eq(0)):
        give_way = "SwitchToThread" if function.target.is_windows else "sched_yield"
        function.call(give_way, returns=INT32)
    if function.target.architecture == "x86_64":
        function.call("llvm.x86.sse2.pause")
    elif function.target.architecture == "aarch64":
        function.call("llvm.aarch64.isb", function.constant(15, INT32))


def _drain(function: Function) -> Function:
    """(pool, thread, threads): run chunks until none is left to claim."""
    address, me, threads = function.parameters
    pool, done = Pointer.at(address, INT64), Variable(function.constant(0))
    with function.loop(0, threads) as turn:
        cell = _worker(pool, (me + turn) % threads) + Worker.CLAIM
        with function.forever() as exhausted:
            claim = cell.atomic_load()
            first, end, invited = _fields(claim)
            with function.when((first >= end) | (me >= invited)):
                function.jump(exhausted)
            own = turn.eq(0)
            with function.when(
                cell.compare_and_swap(claim, where(own, claim + 1, claim - 0x10000))
            ):
                # The job cannot end before this chunk does, so its description is stable now.
                chunk, tasks, chunks = (
                    where(own, first, end - 1),
                    pool[Pool.TASKS],
                    pool[Pool.CHUNKS],
                )
                context = Pointer.at(pool[Pool.CONTEXT], INT64)
                scratch = context[Slot.SCRATCH] + me * context[Slot.SCRATCH_BYTES]
                span = tasks * chunk / chunks, tasks * (chunk + 1) / chunks
                function.call(
                    pool[Pool.KERNEL], context, pool[Pool.TABLE], *span, scratch, returns=INT64
                )
                done.set(done.get() + 1)
    with function.when(done.get() > 0):
        (pool + Pool.UNFINISHED).atomic("sub", done.get())
    function.finish()
    return function


def _parallel(function: Function, drain: Function) -> None:
    """(context, kernel, table, tasks): run all the tasks, on this thread and the workers."""
    address, kernel, table, tasks = function.parameters
    context = Pointer.at(address, INT64)
    pool = Pointer.at(context[Slot.POOL], INT64)
    with function.when((pool + Pool.BUSY).atomic("xchg", 1).ne(0)):  # with another model
        function.call(kernel, address, table, 0, tasks, context[Slot.SCRATCH], returns=INT64)
        function.finish()
    threads = at_most(context[Slot.THREADS], tasks)
    chunks = at_most(threads * _CHUNKS_PER_THREAD, tasks)
    pool[Pool.KERNEL], pool[Pool.CONTEXT], pool[Pool.TABLE] = kernel, address, table
    pool[Pool.TASKS], pool[Pool.CHUNKS], pool[Pool.UNFINISHED] = tasks, chunks, chunks
    with function.loop(0, threads) as number:
        worker = _worker(pool, number)
        first, end = chunks * number / threads, chunks * (number + 1) / threads
        (worker + Worker.CLAIM).atomic("xchg", first | (end << 16) | (threads << 32))
        asleep = worker + Worker.ASLEEP
        with (
            function.when(asleep.atomic_load().ne(0)),
            function.when(asleep.atomic("xchg", 0).ne(0)),
        ):
            function.call(pool[Pool.WAKE], worker[Worker.LOCK])
    function.call(drain, pool.address(), 0, threads)
    spins = Variable(function.constant(0))
    with function.forever() as finished:
        with function.when((pool + Pool.UNFINISHED).atomic_load().eq(0)):
            function.jump(finished)
        _pause(function, spins)
    (pool + Pool.BUSY).atomic("xchg", 0)
    function.finish()


def _work(function: Function, drain: Function) -> None:
    """(pool, thread): serve until stopped."""
    address, me = function.parameters
    pool = Pointer.at(address, INT64)
    worker, spins = _worker(pool, me), Variable(function.constant(0))
    with function.forever():
        first, end, threads = _fields((worker + Worker.CLAIM).atomic_load())
        with function.when(first < end):
            function.call(drain, address, me, threads)
            spins.set(0)
        _pause(function, spins)
        with function.when(spins.get() > _SPINS):
            spins.set(0)
            (worker + Worker.ASLEEP).atomic("xchg", 1)
            first, end, _ = _fields((worker + Worker.CLAIM).atomic_load())
            # Whoever clears the flag decides: if the caller did, its wake-up must be taken.
            must_wait = Variable(first >= end)
            with function.when(first < end):
                must_wait.set((worker + Worker.ASLEEP).atomic("xchg", 0).eq(0))
            with function.when(must_wait.get()):
                blocking = function.constant(1, INT32)
                function.call(pool[Pool.WAIT], worker[Worker.LOCK], blocking, returns=INT32)
                with function.when((pool + Pool.STOP).atomic_load().ne(0)):
                    function.finish()
    function.finish()
