"""The one thread pool that all models share, and how many of its threads a model gets."""

import ctypes
import threading
from functools import cache
from numbers import Integral

import numpy as np

from rushlight import system
from rushlight.compiler.processors import host_target
from rushlight.compiler.support import LINE, MOST_THREADS, WORK, Pool, Worker
from rushlight.errors import InputError
from rushlight.runtime import processors
from rushlight.runtime.cache import cached
from rushlight.runtime.native import Library, address_of, allocate


@cache
def support_library() -> Library:
    target = host_target("baseline")

    def build() -> bytes:
        from rushlight.compiler.emit.support import compile_support

        return compile_support(target)

    return _immortal(Library(cached(b"support", target, build)))


def _immortal[T](value: T) -> T:
    """Workers may still be running while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class ThreadPool:
    """Workers sleep on CPython's own locks, which need no GIL and exist on every platform."""

    def __init__(self) -> None:
        size = 8 * (Pool.WORKERS + MOST_THREADS * LINE)
        self._words = _immortal(allocate(size, "the thread pool").view(np.int64))
        self.address = address_of(self._words)
        self._reset()
        system.on_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._words[Pool.WAIT] = system.function_address("PyThread_acquire_lock")
        self._words[Pool.WAKE] = system.function_address("PyThread_release_lock")
        self._words[Pool.MAIN_THREAD] = threading.main_thread().ident or 0
        self._growing = threading.Lock()
        self.size = 1

    def grow(self, threads: int) -> None:
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        with self._growing:
            while self.size < threads:
                lock = new_lock()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
                self._words[Pool.WORKERS + self.size * LINE + Worker.LOCK] = lock
                serve, name = support_library().function(WORK, 2), f"rushlight-{self.size}"
                worker = threading.Thread(None, serve, name, (self.address, self.size), daemon=True)
                # Ctrl-C may leave a number with no worker, which is harmless, but never with two.
                self.size += 1
                worker.start()


POOL = ThreadPool()


def thread_count(requested: int | None) -> int:
    if requested is None:
        return min(processors.usable_cores(), MOST_THREADS)
    if not isinstance(requested, Integral) or not 1 <= requested <= MOST_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {requested!r}"
        )
    # More would only wait for each other.
    return min(int(requested), processors.usable_processors())
