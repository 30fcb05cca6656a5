"""The tensors that last between calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rushlight.compiler.artifact import State
from rushlight.errors import ExecutionError, InputError
from rushlight.runtime.executable import REENTERED, Executable
from rushlight.runtime.native import address_of, allocate, release

if TYPE_CHECKING:
    from rushlight.runtime.memory import MemoryManager

# ExecuTorch plans the buffers that several methods share in this arena.
_SHARED_ARENA = 2


def identity(method: str, state: State) -> object:
    """Equal for the states that are one tensor."""
    owner = None if state.memory_id == _SHARED_ARENA else method
    return owner, state.memory_id, state.offset, state.size


class StateStore:
    """State in a caller's memory manager, where the file planned it, or else in our own arrays."""

    def __init__(self, executable: Executable, memory: MemoryManager | None = None) -> None:
        self._executable, self._memory = executable, memory
        self._held: dict[object, tuple[State, np.ndarray]] = {}

    def storage(self, method: str, state: State) -> np.ndarray:
        key = identity(method, state)
        if key not in self._held:
            self._held[key] = state, self._new_storage(state)
            self._fill(*self._held[key], untouched=self._memory is None)
        return self._held[key][1]

    def _new_storage(self, state: State) -> np.ndarray:
        what = f"the state {state.name!r}" if state.name else "state"
        if self._memory is None:
            return allocate(state.size, what)
        arena, end = self._memory.arena(state.memory_id), state.offset + state.size
        if end > arena.size:
            raise InputError(
                f"{what} ends at byte {end:,} of arena {state.memory_id}, which has {arena.size:,}"
            )
        if address_of(arena) % 8:
            raise InputError(f"the buffer for arena {state.memory_id} must be aligned to 8 bytes")
        return arena[state.offset : end]

    def _fill(self, state: State, storage: np.ndarray, untouched: bool) -> None:
        initial = self._executable.initial_state[state.initial] if state.initial else None
        if initial is not None:
            storage[:] = initial
        elif self._executable.has_vast_state and self._memory is None:
            release(storage)
        elif not untouched:
            storage[:] = 0

    def reset(self) -> None:
        with self._executable.turn:
            if self._executable.is_running:
                raise ExecutionError(REENTERED)
            for state, storage in self._held.values():
                self._fill(state, storage, untouched=False)
