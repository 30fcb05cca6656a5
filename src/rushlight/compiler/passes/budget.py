"""Chooses the chains to compute in bands, so that a method fits its memory at the least cost."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from rushlight.compiler.ir.expression import work
from rushlight.compiler.ir.graph import Buffer, Method, Tensor
from rushlight.compiler.ir.index import upper
from rushlight.compiler.kernels.choice import Chooser
from rushlight.compiler.passes.bands import Chain, buffer_of, chain_of, in_bands
from rushlight.compiler.passes.memory import Arena

_MOST_BUFFERS = 12
"""In a longer chain, nearly all of a band is border."""
_LAUNCH = 100
"""Instructions to start a kernel."""


@dataclass(frozen=True)
class _Option:
    """A chain that could run in bands."""

    start: int
    chain: Chain
    whole_bytes: int
    """Of the buffers that last through all of its bands."""
    together: frozenset[tuple[Buffer, ...]]
    """The buffers in bands that are live at each of its steps."""

    def size(self, height: int) -> int:
        bands = (sum(self.chain.band_bytes(b, height) for b in live) for live in self.together)
        return self.whole_bytes + max(bands)

    def tallest(self, limit: int) -> int:
        """The height of the fewest even bands that fit, or 0."""
        rows = self.chain.rows
        height = bisect_right(range(1, rows), limit, key=self.size)
        return height and math.ceil(rows / math.ceil(rows / height))


def fit(method: Method, chooser: Chooser, limit: int) -> None:
    """Bring the arena within `limit` bytes, or as near as bands can."""
    arena = Arena(method, chooser)
    if arena.size <= limit:
        return
    search, slot, goal = _Search(method, arena), method.new_slot(), limit
    floor = search.least_size()
    while True:
        steps = list(method.steps)
        for option, height in search.cheapest(max(goal, floor)):
            end = option.start + len(option.chain.tensors)
            steps[option.start : end] = in_bands(option.chain, height, slot)
        arena = Arena(replace(method, steps=steps), chooser)
        if arena.size <= limit or goal <= floor:
            method.steps = steps
            return
        # The estimates leave out the gaps between buffers.
        goal -= max(arena.size - limit, limit // 64)


class _Search:
    """Shortest paths through the steps, each taken alone or within a chain."""

    def __init__(self, method: Method, arena: Arena) -> None:
        self._steps, self._arena = method.steps, arena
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
        bands, added = math.ceil(chain.rows / height), 0.0
        for tensor, piece in chain.pieces.items():
            reach = chain.reaches[buffer_of(tensor)]
            twice = (bands - 1) * max(reach.rows(height) - reach.step * height, 0)
            added += self._work(tensor) * twice / upper(piece.rows) + bands * _LAUNCH
        return added


def _work(tensor: Tensor) -> int:
    assert tensor.formula is not None
    return upper(work(tensor.formula.body))
