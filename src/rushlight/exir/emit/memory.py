"""Giving tensors offsets in an arena, so that those alive together never overlap."""

from collections import defaultdict
from dataclasses import dataclass

from rushlight.formats.container import round_up


@dataclass(eq=False)
class Block:
    """Bytes that are in use from instruction `first` to instruction `last`, both included."""

    size: int
    first: int
    last: int
    offset: int = 0


def place_blocks(blocks: list[Block], alignment: int) -> int:
    """Set each block's offset, in one sweep through time, and return the arena's size."""
    born, dead = defaultdict(list), defaultdict(list)
    for block in blocks:
        if block.size:
            born[block.first].append(block)
            dead[block.last].append(block)
    arena = _Arena()
    for time in sorted(born.keys() | dead.keys()):
        for block in sorted(born[time], key=lambda block: -block.size):
            block.offset = arena.take(round_up(block.size, alignment))
        for block in dead[time]:
            arena.release(block.offset, block.offset + round_up(block.size, alignment))
    return arena.size


class _Arena:
    """A best-fit allocator that joins neighbouring gaps and grows when none fits."""

    def __init__(self) -> None:
        self.size = 0
        self._gap_ends: dict[int, int] = {}
        self._gap_starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        fitting = [
            (end - start, start) for start, end in self._gap_ends.items() if end - start >= size
        ]
        start = min(fitting)[1] if fitting else self._gap_starts.get(self.size, self.size)
        end = self._close(start) if start in self._gap_ends else start
        if start + size < end:
            self.release(start + size, end)
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if start in self._gap_starts:
            start = self._gap_starts[start]
            self._close(start)
        if end in self._gap_ends:
            end = self._close(end)
        self._gap_ends[start], self._gap_starts[end] = end, start

    def _close(self, start: int) -> int:
        end = self._gap_ends.pop(start)
        del self._gap_starts[end]
        return end
