"""Chooses the chains to compute in row tiles, so that a method fits its memory at least cost."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from rushlight.compiler.graph.expression import work
from rushlight.compiler.graph.index import upper
from rushlight.compiler.graph.method import Buffer, Method, Tensor, buffer_of
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.launches import Launcher
from rushlight.compiler.schedule.memory import Arena
from rushlight.compiler.schedule.row_tiles import Chain, chain_of, in_row_tiles

_MOST_BUFFERS = 12
"""In a longer chain, nearly all of a row tile is border."""


@dataclass(frozen=True)
class _Option:
    """A chain that could run in row tiles."""

    start: int
    chain: Chain
    whole_bytes: int
    """Of the buffers that last through all of its row tiles."""
    together: frozenset[tuple[Buffer, ...]]
    """The buffers in row tiles that are live at each of its steps."""

    def size(self, height: int) -> int:
        row_tiles = (sum(self.chain.tile_bytes(b, height) for b in live) for live in self.together)
        return self.whole_bytes + max(row_tiles)

    def tallest(self, limit: int) -> int:
        """The height of the fewest even row tiles that fit, or 0."""
        rows = self.chain.rows
        height = bisect_right(range(1, rows), limit, key=self.size)
        return height and math.ceil(rows / math.ceil(rows / height))


def fit(method: Method, launcher: Launcher, limit: int) -> None:
    """Bring the arena within `limit` bytes, or as near as row tiles can."""

    def planned(trial: Method) -> Arena:
        return Arena(trial, launcher.launches_of(trial), launcher.target)

    arena = planned(method)
    if arena.size <= limit:
        return
    search, slot = _Search(method, arena, launcher.target.machine), method.new_slot()
    goal, floor = limit, search.least_size()
    while True:
        steps = list(method.steps)
        for option, height in search.cheapest(max(goal, floor)):
            end = option.start + len(option.chain.tensors)
            steps[option.start : end] = in_row_tiles(option.chain, height, slot)
        arena = planned(replace(method, steps=steps))
        if arena.size <= limit or goal <= floor:
            method.steps = steps
            return
        # The estimates leave out the gaps between buffers.
        goal -= max(arena.size - limit, limit // 64)


class _Search:
    """Shortest paths through the steps, each taken alone or within a chain."""

    def __init__(self, method: Method, arena: Arena, machine: Machine) -> None:
        self._steps, self._arena, self._launch = method.steps, arena, machine.launch_instructions
        self._options = [list(self._ending_at(end)) for end in range(len(method.steps))]
        self._work = cache(_work)

    def _ending_at(self, end: int) -> Iterator[_Option]:
        first, last, live = self._arena.first, self._arena.last, self._arena.live
        inner: set[Buffer] = set()
        for start in reversed(range(end)):
            step = self._steps[start]
            if not isinstance(step, Tensor) or last.get(buffer_of(step), math.inf) > end:
                return
            inner.add(buffer_of(step))
            if len(inner) > _MOST_BUFFERS:
                return
            if min(first[buffer] for buffer in inner) < start:
                continue
            if (chain := chain_of(self._steps[start : end + 1])) is None:
                return
            during = live[start : end + 1]
            whole = sum(buffer.size for buffer in set().union(*during) - inner)
            together = frozenset(tuple(b for b in each if b in inner) for each in during)
            yield _Option(start, chain, whole, together)

    def least_size(self) -> int:
        least = [0]
        for alone, options in zip(self._arena.needs, self._options, strict=True):
            chained = (max(least[each.start], each.size(1)) for each in options)
            least.append(min([max(least[-1], alone), *chained]))
        return least[-1]

    def cheapest(self, limit: int) -> list[tuple[_Option, int]]:
        """Chains and their heights, the last first."""
        paths: list[tuple[float, list[tuple[_Option, int]]]] = [(0, [])]
        for alone, options in zip(self._arena.needs, self._options, strict=True):
            ways = [paths[-1] if alone <= limit else (math.inf, [])]
            for option in options:
                if height := option.tallest(limit):
                    cost, chosen = paths[option.start]
                    cost += self._added_work(option.chain, height)
                    ways.append((cost, [(option, height), *chosen]))
            paths.append(min(ways, key=lambda way: way[0]))
        return paths[-1][1]

    def _added_work(self, chain: Chain, height: int) -> float:
        row_tiles, added = math.ceil(chain.rows / height), 0.0
        for tensor, piece in chain.pieces.items():
            reach = chain.reaches[buffer_of(tensor)]
            twice = (row_tiles - 1) * max(reach.rows(height) - reach.step * height, 0)
            added += self._work(tensor) * twice / upper(piece.rows) + row_tiles * self._launch
        return added


def _work(tensor: Tensor) -> int:
    assert tensor.formula is not None
    return upper(work(tensor.formula.body))
