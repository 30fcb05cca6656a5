"""The memory that the runtime shares with the generated thread pool and the Python bridge."""

from enum import IntEnum

LINE = 16
"""Words between things that different cores write. Some cores fetch 128 bytes at a time."""
MOST_THREADS = 256

PARALLEL, WORK, BRIDGE = "rushlight_parallel", "rushlight_work", "rushlight_bridge"
POLL, CALL_BACK = "rushlight_poll", "rushlight_call_back"

SURELY_FITS = 16 << 20
"""Bytes that any machine that runs Python can spare, so that they need no check."""


class Pool(IntEnum):
    BUSY = 0
    WAIT = 1
    """A function that takes a worker's `LOCK` and 1, and blocks until it is woken."""
    WAKE = 2
    STOP = 3
    """Once this is set, a worker that is woken returns."""
    MAIN_THREAD = 4
    """Python's number for the only thread that runs signal handlers."""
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


class Host(IntEnum):
    """What a method needs from the Python that runs it."""

    POLL = 0
    CALL_BACK = 1
    DISPATCHER = 2
    """A Python function that takes the number of a `Callback`."""
    MEMORY = 3
    """The bytes that a call may write, or 0 if its greatest sizes fit."""
    DUE = 4
    """When signal handlers next run. This word and those after it start each call as 0."""
    IS_LONG = 5
    """Set once they have run."""
    RAISED = 6


class Bridge(IntEnum):
    """What the bridge is told about a method."""

    ENTRY = 0
    CONTEXT = 1
    ARRAY_TYPE = 2
    COUNT = 3
    PACE = 4
    """The address of the method's `Pace`, or 0 if it never hands work to the pool."""
    ARGUMENTS = 5
    """For each: its dtype object, its slot, its rank, then each size, or minus a slot for it."""


class Pace(IntEnum):
    """What a method's calls have taught about using the pool. It starts as zeros."""

    STARTED = 0
    ENDED = 1
    HABITS = 2
    """A `Habit` for calls that come back to back, and one for those that come after a pause."""


class Habit(IntEnum):
    SHAPES = 0
    ALONE = 1
    USUAL = 2
    """The mean time of a call, taken the habitual way."""
    PHASE = 3
    WAIT = 4
    """How much longer than others this phase lasts."""
    SPENT = 5
    CALLS = 6
    SLOWEST = 7
    LAST_WAIT = 8


PACE_WORDS = Pace.HABITS + 2 * len(Habit)

MISMATCH = -1
"""The bridge's status when an argument is not the array that the method expects."""
RAISED = -2
"""A method's status when a signal handler or a callback has raised."""
