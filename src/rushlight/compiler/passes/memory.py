"""Gives each buffer its offset: in the packed weights, or in an arena that reuses memory."""

from collections import defaultdict
from collections.abc import Iterable

from rushlight.compiler.artifact import ALIGNMENT, Slot
from rushlight.compiler.ir.graph import Buffer, Jump, Label, Method, Step, Store, Tensor


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _buffers(tensors: Iterable[Tensor]) -> list[Buffer]:
    return list({tensor.place.buffer: None for tensor in tensors if tensor.place})


def _touched(step: Step) -> list[Buffer]:
    return _buffers((*step.operands, *((step,) if isinstance(step, Tensor) else step.written)))


def weights_of(method: Method) -> list[Buffer]:
    return _buffers(each for step in method.steps for each in step.operands if each.constant)


def plan_weights(methods: list[Method]) -> int:
    """Weights lie in the order of their first use, so a method reads them as one stream."""
    end = 0
    for buffer in dict.fromkeys(each for method in methods for each in weights_of(method)):
        buffer.slot, buffer.offset = Slot.WEIGHTS, end
        end += aligned(buffer.size)
    return end


def lifetimes(method: Method) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last step at which each buffer of the arena must hold its contents."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    labels: dict[Step, int] = {}
    loops = []
    for position, step in enumerate(method.steps):
        for buffer in _touched(step):
            if buffer.slot == Slot.ARENA:
                first.setdefault(buffer, position)
                last[buffer] = position
        if isinstance(step, Label):
            labels[step] = position
        elif isinstance(step, Jump) and step.label in labels:
            loops.append((labels[step.label], position))
    stores = (step for step in method.steps if isinstance(step, Store))
    variables = set(_buffers(variable for store in stores for variable in store.variables))
    for start, end in loops:  # inner loops end first
        for buffer in first:
            carried = first[buffer] < start or (buffer in variables and first[buffer] <= end)
            if carried and last[buffer] >= start:
                first[buffer], last[buffer] = min(first[buffer], start), max(last[buffer], end)
    return first, last


def plan_arena(method: Method) -> int:
    """Each buffer takes the lowest gap that is free, which keeps the same lines in the cache."""
    first, last = lifetimes(method)
    starting = defaultdict(list)
    for buffer, position in first.items():
        starting[position].append(buffer)
    live: list[Buffer] = []
    size = 0
    for position, buffers in sorted(starting.items()):
        live = [buffer for buffer in live if last[buffer] >= position]
        for buffer in buffers:
            buffer.offset = 0
            for other in sorted(live, key=lambda each: each.offset):
                if buffer.offset + buffer.size <= other.offset:
                    break
                buffer.offset = max(buffer.offset, other.offset + aligned(other.size))
            live.append(buffer)
            size = max(size, buffer.offset + aligned(buffer.size))
    return size
