"""A thread that can sleep under a lock, by the calls of POSIX or of Windows."""

from enum import IntEnum

from rushlight.compiler.dtypes import INT32, INT64
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value


class Word(IntEnum):
    """The words of a thread's record. No platform's mutex or condition takes more than eight."""

    MUTEX = 0
    CONDITION = 8
    HANDLE = 16
    WOKEN = 17
    POOL = 18
    NUMBER = 19


class _Thread:
    def __init__(self, record: Pointer) -> None:
        self._record, self._function = record, record.function
        self._mutex, self._condition = record + Word.MUTEX, record + Word.CONDITION


class PosixThread(_Thread):
    def start(self, entry: Value) -> Value:
        """Run `entry(record)`. Gives the system's error, or 0."""
        self._call("mutex_init", self._mutex, 0)
        self._call("cond_init", self._condition, 0)
        error = self._call("create", self._record + Word.HANDLE, 0, entry, self._record)
        with self._function.when(error.ne(0)):
            self._destroy()
        return error

    def join(self) -> None:
        self._call("join", self._record[Word.HANDLE], 0)
        self._destroy()

    def lock(self) -> None:
        self._call("mutex_lock", self._mutex)

    def unlock(self) -> None:
        self._call("mutex_unlock", self._mutex)

    def sleep(self) -> None:
        self._call("cond_wait", self._condition, self._mutex)

    def signal(self) -> None:
        self._call("cond_signal", self._condition)

    def _destroy(self) -> None:
        self._call("cond_destroy", self._condition)
        self._call("mutex_destroy", self._mutex)

    def _call(self, name: str, *arguments: Pointer | Value | int) -> Value:
        return self._function.call(f"pthread_{name}", *arguments, returns=INT32)


class WindowsThread(_Thread):
    """The lock and the condition are ready when they are zero, and need no destroying."""

    def start(self, entry: Value) -> Value:
        function, record = self._function, self._record
        handle = function.call("CreateThread", 0, 0, entry, record, 0, 0, returns=INT64)
        record[Word.HANDLE], error = handle, Variable(function.constant(0, INT32))
        with function.when(handle.eq(0)):
            error.set(function.call("GetLastError", returns=INT32))
        return error.get()

    def join(self) -> None:
        self._function.call("WaitForSingleObject", self._record[Word.HANDLE], self._forever())
        self._function.call("CloseHandle", self._record[Word.HANDLE])

    def lock(self) -> None:
        self._function.call("AcquireSRWLockExclusive", self._mutex)

    def unlock(self) -> None:
        self._function.call("ReleaseSRWLockExclusive", self._mutex)

    def sleep(self) -> None:
        arguments = self._condition, self._mutex, self._forever(), 0
        self._function.call("SleepConditionVariableSRW", *arguments)

    def signal(self) -> None:
        self._function.call("WakeConditionVariable", self._condition)

    def _forever(self) -> Value:
        return self._function.constant(-1, INT32)


def system_thread(record: Pointer) -> PosixThread | WindowsThread:
    """The thread of a record, which starts as zeros."""
    return (WindowsThread if record.function.target.is_windows else PosixThread)(record)
