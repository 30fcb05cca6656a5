"""Gives up a recursive search that would take exponential time, or overflow the stack."""

import threading
from collections.abc import Callable
from functools import wraps

_MOST_STEPS, _DEEPEST = 2000, 60


class _Exhausted(Exception):
    pass


class _Search(threading.local):
    steps = depth = 0


def or_else[A, R](estimate: Callable[[A], R]) -> Callable[[Callable[[A], R]], Callable[[A], R]]:
    """Only the outermost call falls back on `estimate`, so inner results stay exact."""
    search = _Search()

    def limit(function: Callable[[A], R]) -> Callable[[A], R]:
        @wraps(function)
        def limited(argument: A) -> R:
            depth = search.depth
            search.steps = steps = search.steps + 1 if depth else 0
            if steps > _MOST_STEPS or depth > _DEEPEST:
                raise _Exhausted
            search.depth = depth + 1
            try:
                return function(argument)
            except _Exhausted:
                if depth:
                    raise
            finally:
                search.depth = depth
            return estimate(argument)

        return limited

    return limit
