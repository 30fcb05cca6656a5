"""The one thread pool that all models share, and how many of its threads a model gets."""

import ctypes
import math
import os
import threading
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

import numpy as np

from rushlight.compiler.support import (
    BRIDGE,
    CALL_BACK,
    LINE,
    MOST_THREADS,
    PARALLEL,
    POLL,
    WORK,
    Pool,
    Worker,
)
from rushlight.compiler.target import host_target
from rushlight.errors import InputError
from rushlight.runtime.cache import cached
from rushlight.runtime.native import Library, address_of, allocate


@cache
def support_library() -> Library:
    target = host_target("baseline")

    def build() -> bytes:
        from rushlight.compiler.pipeline import compile_support

        return compile_support(target)

    symbols = PARALLEL, WORK, BRIDGE, POLL, CALL_BACK
    library = Library([cached(b"support", target, build)], symbols)
    return _immortal(library)


def _immortal[T](value: T) -> T:
    """Workers may still be running while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class ThreadPool:
    """Workers sleep on CPython's own locks, which need no GIL and exist on every platform."""

    def __init__(self) -> None:
        size = 8 * (Pool.WORKERS + MOST_THREADS * LINE)
        self._words = _immortal(allocate(size, "the thread pool").view(np.int64))
        self.address = address_of(self._words)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words[:] = 0
        self._words[Pool.WAIT] = _python_function("PyThread_acquire_lock")
        self._words[Pool.WAKE] = _python_function("PyThread_release_lock")
        self._words[Pool.MAIN_THREAD] = threading.main_thread().ident or 0
        self._growing = threading.Lock()
        self.size = 1

    def grow(self, threads: int) -> None:
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_python_function("PyThread_allocate_lock"))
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
        return min(usable_cores(), MOST_THREADS)
    if not isinstance(requested, Integral) or not 1 <= requested <= MOST_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {requested!r}"
        )
    return min(int(requested), usable_processors())  # More would only wait for each other.


def usable_processors() -> int:
    """How many threads this process can run at once, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def usable_cores() -> int:
    """As `usable_processors`, with those that share a physical core counted once."""
    with suppress(OSError, AttributeError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = {Path(siblings.format(number)).read_text() for number in os.sched_getaffinity(0)}
        return min(len(cores), usable_processors())
    return usable_processors()
