"""Timing of repeated calls."""

from collections.abc import Callable
from time import perf_counter

WARM_UP_SHARE = 0.25


def time_calls(call: Callable[[], object], seconds: float, fewest: int = 5) -> list[float]:
    """Each call's duration over about `seconds`, after warming caches and waking threads."""
    _repeat(call, seconds * WARM_UP_SHARE, 1)
    return _repeat(call, seconds, fewest)


def _repeat(call: Callable[[], object], seconds: float, minimum: int) -> list[float]:
    durations: list[float] = []
    end = perf_counter()
    deadline = end + seconds
    while end < deadline or len(durations) < minimum:
        start = perf_counter()
        call()
        end = perf_counter()
        durations.append(end - start)
    return durations
