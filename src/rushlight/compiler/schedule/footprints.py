"""How far a kernel's result may lie over an operand that nothing reads afterwards."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rushlight.compiler.graph.index import (
    Axis,
    Index,
    Minimum,
    Polynomial,
    Quotient,
    fresh_axis,
    from_terms,
    lower,
    terms_of,
    upper,
)
from rushlight.compiler.graph.term import Term, free, walk
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.nest import Read


class Leeway(NamedTuple):
    """The safe distances, in bytes, from the start of the operand to that of the result."""

    below: float = -math.inf
    """Up to this, if the tasks run in order."""
    above: float = math.inf
    """From this on, if they run backwards."""
    exactly: int | None = None
    """Each element replaces the one that it comes from, on any thread."""


def leeway(kernel: Kernel, starts: dict[int, int], in_order: bool) -> Leeway:
    """`starts` places the result, which is operand 0, and the operands that share one buffer."""
    task = [fresh_axis(extent) for extent in kernel.tasks]
    touched = kernel.touched(task) if in_order or kernel.writes_once else []
    reads = [read for read in touched[1:] if read.operand in starts]
    if not reads:
        return Leeway()
    written = touched[0]
    distances = {_start(read, starts) - _start(written, starts) for read in reads}
    alike = all(read.dtype.itemsize == written.dtype.itemsize for read in reads)
    distance = distances.pop()
    is_exact = kernel.writes_once and alike and not distances and isinstance(distance, int)
    found = Leeway(exactly=upper(distance) if is_exact else None)
    if not in_order or not all(_is_static(each) for each in (*task, written, *reads)):
        return found
    first_written, end_written = _ranges(written, starts, task)
    firsts, ends = zip(*(_ranges(read, starts, task) for read in reads), strict=True)
    still_needed = np.minimum.accumulate(np.min(firsts, 0)[::-1])[::-1]
    needed_backwards = np.maximum.accumulate(np.max(ends, 0))
    return found._replace(
        below=int((still_needed - end_written).min()),
        above=int((needed_backwards - first_written).max()),
    )


def _start(read: Read, starts: dict[int, int]) -> Index:
    return starts[read.operand] + read.offset * read.dtype.itemsize


def _is_static(term: Term) -> bool:
    return all(
        isinstance(part.extent, int)
        if isinstance(part, Axis)
        else isinstance(part, Polynomial | Quotient | Minimum)
        for part in walk(term.offset if isinstance(term, Read) else term)
    )


def _ranges(read: Read, starts: dict[int, int], task: Sequence[Axis]) -> tuple[Any, Any]:
    """For each task in turn, the first byte that it touches and the one after the last."""
    start = _start(read, starts)
    terms = terms_of(start).items()
    moving = from_terms({m: n for m, n in terms if any(not a.free.isdisjoint(task) for a in m)})
    axes = [*task, *(a for a in free(moving) if isinstance(a, Axis) and a not in task)]
    extents = [upper(axis.extent) for axis in axes]
    grid = dict(zip(axes, np.indices(extents, sparse=True), strict=True))
    everywhere = np.broadcast_to(_evaluated(moving, grid), extents)
    by_task = everywhere.reshape(math.prod(extents[: len(task)]), -1)
    rest = start - moving
    return by_task.min(1) + lower(rest), by_task.max(1) + upper(rest) + read.dtype.itemsize


def _evaluated(index: Index, grid: dict[Axis, np.ndarray]) -> Any:
    if isinstance(index, Axis):
        return grid[index]
    if isinstance(index, Quotient | Minimum):
        combine = np.floor_divide if isinstance(index, Quotient) else np.minimum
        return combine(*(_evaluated(each, grid) for each in index.args))
    return sum(
        factor * math.prod(_evaluated(atom, grid) for atom in monomial)
        for monomial, factor in terms_of(index).items()
    )
