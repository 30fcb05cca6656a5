"""Where things lie in the memory that a caller gives to one instance of a model."""

import math
from enum import IntEnum

from rushlight.compiler.artifact import ALIGNMENT, Port, Slot, State
from rushlight.formats.container import round_up
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime.state import identity
from rushlight.standalone.interface import Call, Interface


class Header(IntEnum):
    """The first 64-bit words."""

    MARK = 0
    """Made from the instance's address, so that a copy of one is refused like a blank one."""
    MESSAGE = 1
    """The number of the last failure's text."""
    CONTEXT = 2
    """One context serves all the methods."""


class Layout:
    """Offsets in bytes, from the first aligned address."""

    def __init__(self, interface: Interface) -> None:
        entries = [call.entry for call in interface.calls]
        self._end = 0
        self._take(8 * (Header.CONTEXT + max([Slot.FIRST_FREE, *(e.slots for e in entries)])))
        self.first_state = self._end
        self._states: dict[object, tuple[State, int]] = {}
        for call in interface.calls:
            for state in call.entry.states:
                if (key := identity(call.original, state)) not in self._states:
                    self._states[key] = state, self._take(state.size)
        self.state_bytes = self._end - self.first_state
        self.scratch_bytes = max((entry.scratch_bytes for entry in entries), default=0)
        self.scratch = self._take(self.scratch_bytes)
        self.arena_bytes = max((entry.arena_bytes for entry in entries), default=0)
        self.arena = self._take(self.arena_bytes)
        self._spare = self._end
        self._take(max((sum(map(_room, _spared(call))) for call in interface.calls), default=0))
        self.bytes = self._end + ALIGNMENT - 8
        """What the caller provides, at an address that is a multiple of 8."""

    def _take(self, size: int) -> int:
        start, self._end = self._end, self._end + round_up(size, ALIGNMENT)
        return start

    @property
    def states(self) -> list[tuple[State, int]]:
        return list(self._states.values())

    def state(self, call: Call, state: State) -> int:
        return self._states[identity(call.original, state)][1]

    def spare(self, call: Call) -> dict[int, int]:
        """By slot, room for the results that the caller gives no buffer for."""
        offsets, end = {}, self._spare
        for port in _spared(call):
            offsets[port.slot], end = end, end + _room(port)
        return offsets


def _spared(call: Call) -> list[Port]:
    return [*call.unwanted, *(port for _, port in call.entry.signature.mutations)]


def _room(port: Port) -> int:
    return round_up(math.prod(port.shape) * dtype_named(port.dtype or "").itemsize, ALIGNMENT)
