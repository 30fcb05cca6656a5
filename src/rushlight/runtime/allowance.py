"""How much memory each call of a method may write."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rushlight.compiler.support import SURELY_FITS, Host
from rushlight.runtime import machine
from rushlight.runtime.executable import Executable

Native = Callable[..., int]
# The system ends a process somewhat before its own pages fill the memory.
_USABLE = 0.9


def held_to_memory(native: Native, name: str, executable: Executable, host: np.ndarray) -> Native:
    """Refuse fixed sizes that do not fit now, and turn on the check of those that vary."""
    entry, weights = executable.artifact.methods[name], executable.artifact.weight_bytes
    if not entry.demand_varies:
        machine.require_memory(weights + entry.demand, f"each call of {name!r}")
    if executable.has_vast_state:
        usable = int(_USABLE * machine.memory_bytes())

        def with_what_is_left(*arrays: Any) -> int:
            host[Host.MEMORY] = max(usable - machine.resident_bytes(), 1)
            return native(*arrays)

        return with_what_is_left
    if entry.demand > SURELY_FITS and entry.demand > (spare := machine.memory_bytes() - weights):
        host[Host.MEMORY] = max(spare, 1)
    return native
