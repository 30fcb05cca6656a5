"""Gives each buffer its offset: in the packed weights, or in an arena that reuses memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from heapq import heappop, heappush
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.method import Buffer, Method, Step, Store, Tensor
from rushlight.compiler.schedule.footprints import Leeway, leeway
from rushlight.compiler.schedule.launches import Launch
from rushlight.compiler.target import Target
from rushlight.formats.container import round_up

# The sum of the buffers' lifetimes, in steps, beyond which comparing them in pairs costs too much.
_CROWDED = 1_000_000


def _buffers(tensors: Iterable[Tensor]) -> list[Buffer]:
    return list({tensor.place.buffer: None for tensor in tensors if tensor.place})


def _touched(step: Step) -> list[Buffer]:
    return _buffers((*step.operands, *((step,) if isinstance(step, Tensor) else step.written)))


def weights_of(method: Method) -> list[Buffer]:
    return _buffers(each for step in method.steps for each in step.operands if each.constant)


def plan_weights(methods: list[Method], alignment: int) -> int:
    """Weights lie in the order of their first use, so a method reads them as one stream."""
    end = 0
    for buffer in dict.fromkeys(each for method in methods for each in weights_of(method)):
        buffer.slot, buffer.offset = Slot.WEIGHTS, end
        end += round_up(buffer.size, alignment)
    return end


def lifetimes(method: Method) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last step at which each buffer of the arena must hold its contents."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, step in enumerate(method.steps):
        for buffer in _touched(step):
            if buffer.slot == Slot.ARENA:
                first.setdefault(buffer, position)
                last[buffer] = position
    stores = (step for step in method.steps if isinstance(step, Store))
    variables = set(_buffers(variable for store in stores for variable in store.variables))
    for start, end in method.loops():  # inner loops end first
        for buffer in first:
            accumulates = buffer in variables or last[buffer] > end
            carried = first[buffer] < start or (accumulates and first[buffer] <= end)
            if carried and last[buffer] >= start:
                first[buffer], last[buffer] = min(first[buffer], start), max(last[buffer], end)
    return first, last


class _Reuse(NamedTuple):
    """A step whose result may lie over an operand that dies there."""

    step: Step
    result: Buffer
    operand: Buffer
    leeway: Leeway

    @property
    def saving(self) -> int:
        result, operand = self.result.size, self.operand.size
        distances = (min(self.leeway.below, 0), max(self.leeway.above, 0), self.leeway.exactly)
        spans = (max(d + result, operand) - min(d, 0) for d in distances if d is not None)
        return int(max(result + operand - min(spans), 0))


class Arena:
    """Gives each buffer the lowest offset that is free while it lives."""

    def __init__(
        self, method: Method, launches: Mapping[Step, list[Launch]], target: Target
    ) -> None:
        self._steps, self.alignment = method.steps, target.alignment
        # With no pool, tasks run in order. Finding what that allows takes time.
        self._in_order = target.machine.spares_memory and not target.threaded
        self.first, self.last = lifetimes(method)
        if sum(self.last[buffer] - start for buffer, start in self.first.items()) > _CROWDED:
            self._reuses: list[list[_Reuse]] = [[] for _ in method.steps]
            self.size = self._recycle()
            return
        self._reuses = [self._reuses_at(n, launches[step]) for n, step in enumerate(method.steps)]
        self._barred = self._barred_distances()
        by_time = sorted(self.first, key=self.first.__getitem__)
        by_size = sorted(by_time, key=lambda buffer: -buffer.size)
        plans = (self._placed(order) for order in (by_time, by_size, by_time[::-1]))
        # On a tie the first wins, which keeps the same lines in the cache.
        self.size, offsets = min(plans, key=lambda plan: plan[0])
        for buffer, offset in offsets.items():
            buffer.offset = offset

    @cached_property
    def live(self) -> list[list[Buffer]]:
        live: list[list[Buffer]] = [[] for _ in self._steps]
        for buffer, start in self.first.items():
            for position in range(start, self.last[buffer] + 1):
                live[position].append(buffer)
        return live

    def _recycle(self) -> int:
        """Give each buffer the place of a dead one of its size, or else a new one."""
        end, held = 0, defaultdict[int, list[tuple[int, int]]](list)
        for buffer in sorted(self.first, key=self.first.__getitem__):
            places = held[size := round_up(buffer.size, self.alignment)]
            if places and places[0][0] < self.first[buffer]:
                buffer.offset = heappop(places)[1]
            else:
                buffer.offset, end = end, end + size
            heappush(places, (self.last[buffer], buffer.offset))
        return end

    @cached_property
    def needs(self) -> list[int]:
        """The bytes that each step would take if there were no gaps."""
        changes = [0] * (len(self._steps) + 1)
        for buffer, start in self.first.items():
            changes[start] += buffer.size
            changes[self.last[buffer] + 1] -= buffer.size
        return [
            held - max((each.saving for each in reuses), default=0)
            for held, reuses in zip(accumulate(changes[:-1]), self._reuses, strict=True)
        ]

    @property
    def fullest(self) -> str:
        """The layer that needs the most."""
        pairs = zip(self.needs, self._steps, strict=True)
        layers = [(need, step.origin) for need, step in pairs if isinstance(step, Tensor)]
        return max(layers, key=lambda layer: layer[0], default=(0, ""))[1]

    @cached_property
    def backwards(self) -> set[Step]:
        """The steps whose tasks must run from the last to the first."""
        return {
            step
            for reuses in self._reuses
            for step, result, operand, leeway in reuses
            if leeway.above <= result.offset - operand.offset < operand.size
        }

    def leeway(self, result: Buffer, operand: Buffer) -> Leeway:
        """How far a buffer may lie over another, at the step that first writes it."""
        reuses = self._reuses[self.first[result]]
        return next((each.leeway for each in reuses if each.operand is operand), Leeway())

    def _reuses_at(self, position: int, launches: list[Launch]) -> list[_Reuse]:
        step = self._steps[position]
        if not isinstance(step, Tensor) or not step.formula or not step.place:
            return []
        result = step.place.buffer
        dying = [b for b in _buffers(step.operands) if self.last.get(b) == position]
        if self.first.get(result) != position or result in dying or not dying:
            return []
        if len(launches) != 1:
            return []
        (launch,), reuses = launches, list[_Reuse]()
        for operand in sorted(dying, key=lambda buffer: -buffer.size):
            # Tasks have one order, so only one operand may depend on it.
            in_order = self._in_order and not reuses
            starts = launch.operands.starts_in(result) | launch.operands.starts_in(operand)
            reuses.append(_Reuse(step, result, operand, leeway(launch.kernel, starts, in_order)))
        return reuses

    def _barred_distances(self) -> dict[Buffer, dict[Buffer, list[tuple[float, float]]]]:
        """For two buffers that live at once, open ranges of the first's offset less the other's."""
        barred: dict[Buffer, dict[Buffer, list[tuple[float, float]]]] = defaultdict(dict)
        for buffer, start in self.first.items():
            for other in self.live[start]:
                barred[buffer][other] = [(-buffer.size, other.size)]
                barred[other][buffer] = [(-other.size, buffer.size)]
        for _, result, operand, (below, above, exactly) in chain.from_iterable(self._reuses):
            low, high = max(below, -result.size), min(above, operand.size)
            is_between = exactly is not None and low < exactly < high
            ends = [low, exactly or 0, high] if is_between else [low, high]
            barred[result][operand] = list(pairwise(ends))
            barred[operand][result] = [(-end, -start) for start, end in pairwise(ends)]
        return barred

    def _placed(self, order: list[Buffer]) -> tuple[int, dict[Buffer, int]]:
        offsets: dict[Buffer, int] = {}
        for buffer in order:
            taken = sorted(
                (offsets[other] + low, offsets[other] + high)
                for other, ranges in self._barred[buffer].items()
                if other in offsets
                for low, high in ranges
            )
            offset = 0
            for low, high in taken:
                if low < offset < high:
                    offset = round_up(int(high), self.alignment)
            offsets[buffer] = offset
        end = max((offset + buffer.size for buffer, offset in offsets.items()), default=0)
        return round_up(end, self.alignment), offsets
