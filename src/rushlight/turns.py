"""Exports take turns, since tracing changes PyTorch, and the module, for the whole process."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress

from rushlight.errors import ExportError
from rushlight.system import on_fork

_SECONDS_BETWEEN_SIGNALS = 0.1

# An export loads its file, so this is taken before the runtime's locks, and never after them.
TURN = threading.RLock()
_is_abandoned = False


def in_turn[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For every way in to the exporter. One of them may call another."""

    @functools.wraps(function)
    def exclusive(*args: P.args, **kwargs: P.kwargs) -> R:
        if _is_abandoned:
            raise ExportError(
                "This process was forked while another thread was exporting, which left PyTorch "
                "in the middle of a trace. To export here, start it with spawn or forkserver."
            )
        if TURN._is_owned():  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        try:
            # On Windows, Ctrl-C does not end a wait for a lock.
            while not TURN.acquire(timeout=_SECONDS_BETWEEN_SIGNALS):
                pass
            return function(*args, **kwargs)
        finally:
            with suppress(RuntimeError):  # Ctrl-C came before the turn did.
                TURN.release()

    return exclusive


def _after_fork() -> None:
    """A fork does not wait for an export, as it may hold locks that the export has yet to take."""
    global _is_abandoned
    if TURN.acquire(blocking=False):
        TURN.release()
    else:
        _is_abandoned = True


on_fork(after_in_child=_after_fork)
