"""The memory that the runtime shares with the generated thread pool and the Python bridge."""

from enum import IntEnum

LINE = 16
"""Words between things that different cores write. Some cores fetch 128 bytes at a time."""
MOST_THREADS = 256

PARALLEL, WORK, BRIDGE = "rushlight_parallel", "rushlight_work", "rushlight_bridge"


class Pool(IntEnum):
    BUSY = 0
    WAIT = 1
    """A function that takes a worker's `LOCK` and 1, and blocks until it is woken."""
    WAKE = 2
    STOP = 3
    """Once this is set, a worker that is woken returns."""
    KERNEL = LINE
    CONTEXT = LINE + 1
    TABLE = LINE + 2
    TASKS = LINE + 3
    CHUNKS = LINE + 4
    UNFINISHED = 2 * LINE
    WORKERS = 3 * LINE
    """A line of `Worker` for each thread. The caller is the first."""


class Worker(IntEnum):
    CLAIM = 0
    ASLEEP = 1
    LOCK = 2


class Bridge(IntEnum):
    """What the bridge is told about a method."""

    ENTRY = 0
    CONTEXT = 1
    ARRAY_TYPE = 2
    COUNT = 3
    ARGUMENTS = 4
    """For each: its dtype object, its slot, its rank, then each size, or minus a slot for it."""


MISMATCH = -1
"""The bridge's status when an argument is not the array that the method expects."""
