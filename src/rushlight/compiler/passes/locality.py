"""Chooses the layers that a thread computes together, a band at a time, within its own cache."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rushlight.compiler.artifact import Slot
from rushlight.compiler.ir.expression import DOT, Load
from rushlight.compiler.ir.graph import (
    Assign,
    Bands,
    Carry,
    Given,
    Guard,
    Method,
    Step,
    Tensor,
    Together,
)
from rushlight.compiler.ir.index import Axis, ceil_divide, offset_of, upper
from rushlight.compiler.kernels.arrangement import pace
from rushlight.compiler.passes.bands import Chain, Piece, buffer_of, chain_of, cut, one_band
from rushlight.compiler.passes.memory import aligned, lifetimes
from rushlight.compiler.target import Target

_MOST_WINDOWS = 2
_LEAST_ROWS = 8
_ELEMENTS_IN_BAND = 4096
_SHORTEST_ROW = 32


def fuse_depth_first(method: Method, target: Target) -> None:
    """Layers around a sliding window, whose results between them would overflow the cache."""
    if target.bare_metal:  # `budget` does this there, as far as memory demands
        return
    (first, last), steps, end = lifetimes(method), method.steps, len(method.steps) - 1
    while end > 0:
        *_, (start, chain) = (end, None), *_chains(steps, end, first, last, target)
        if chain and (height := _height(chain, target)):
            steps[start : end + 1] = [_sliding(chain, height)]
            end = start
        end -= 1


def _chains(
    steps: Sequence[Step], end: int, first: dict, last: dict, target: Target
) -> Iterator[tuple[int, Chain]]:
    """Ever longer chains that end at a step."""
    inner, weights = set(), 0
    for start in reversed(range(end + 1)):
        step = steps[start]
        if not isinstance(step, Tensor) or _is_transformed(step):
            return
        weights += sum(each.most_bytes for each in step.operands if each.constant)
        if start == end:
            continue
        buffer = buffer_of(step)
        inner.add(buffer)
        is_spared = last.get(buffer, end + 1) <= end and buffer.size > 2 * target.cache_bytes
        if not is_spared or len(inner) > _MOST_WINDOWS or weights > target.cache_bytes // 4:
            return
        if min(first[each] for each in inner) == start:
            if (chain := chain_of(steps[start : end + 1])) is None:
                return
            yield start, chain


def _is_transformed(tensor: Tensor) -> bool:
    """Winograd's patches would be cut across."""
    return bool(tensor.formula and any(tiling.windows for tiling in tensor.formula.tilings))


def _height(chain: Chain, target: Target) -> int:
    """The tallest band that takes half the cache, or 0 if one row overflows even a shared one."""

    def size(height: int) -> int:
        return sum(chain.band_bytes(buffer, height) for buffer in chain.pitches)

    if size(1) > 16 * target.cache_bytes or chain.rows < _LEAST_ROWS:
        return 0
    heights = range(1, chain.rows // _LEAST_ROWS + 1)
    return max((each for each in heights if size(each) <= target.cache_bytes // 2), default=1)


def _sliding(chain: Chain, height: int) -> Together:
    bands = Bands.of(ceil_divide(chain.rows, height))
    parts = one_band(chain, height, bands.number, bands.follows)
    windows = {buffer_of(a): buffer_of(b) for a, b in zip(chain.tensors, parts, strict=True)}
    end, carries = 0, []
    for buffer, pitch in chain.pitches.items():
        window, shift = windows[buffer], chain.reaches[buffer].step * height * pitch
        window.slot, window.offset = Slot.SCRATCH, end
        if window.size > shift:
            carries.append(Carry(end, shift, window.size - shift))
        end += aligned(window.size)
    return Together(chain.tensors, tuple(parts), bands, tuple(carries), end)


def fuse_rows(method: Method, target: Target) -> None:
    """Norms, statistics and quantization that follow each other along the same rows."""
    if not target.threaded:
        return
    steps: list[Step] = []
    rows: dict[Tensor, Axis] = {}
    for step in method.steps:
        is_given = isinstance(step, Tensor) and step.definition == Given()
        if is_given or (isinstance(step, Assign | Guard) and not step.operands):
            steps.append(step)
            continue
        if rows and (axis := _row_axis(step, rows)) is None:
            steps += _by_rows(rows)
            rows = {}
        if isinstance(step, Tensor) and (axis := _row_axis(step, rows)) is not None:
            rows[step] = axis
        else:
            steps.append(step)
    method.steps = steps + _by_rows(rows)


def _row_axis(step: Step, earlier: dict[Tensor, Axis]) -> Axis | None:
    """The axis along which a step reads each earlier tensor's rows, as they were written."""
    formula = step.formula if isinstance(step, Tensor) else None
    if not isinstance(step, Tensor) or formula is None or formula.tilings or not formula.loads:
        return None
    if any(each.reducer is DOT or len(each.axes) > 1 for each in formula.reductions):
        return None  # neighbouring windows share their loads, and a band would part them
    buffers = {buffer_of(each): each for each in earlier}
    whole = Load(step.dtype, step, *formula.index)
    largest = max((whole, *formula.loads), key=lambda load: upper(load.tensor.count))
    assert largest.tensor.place is not None
    address = offset_of(largest.indices, largest.tensor.place.strides)
    widest = max((upper(each.count) for row in earlier for each in row.operands), default=0)
    is_small = upper(largest.tensor.count) * _SHORTEST_ROW <= widest  # as statistics are

    def follows(load: Load, axis: Axis) -> bool:
        if (source := buffers.get(buffer_of(load.tensor))) is None:
            return True
        assert source.formula is not None
        return (
            load.tensor is source
            and load.indices[source.formula.index.index(earlier[source])] is axis
        )

    for axis in sorted(formula.axes, key=lambda each: -upper(each.extent)):
        is_rows = upper(axis.extent) >= _LEAST_ROWS and (
            is_small or pace(address, axis) >= _SHORTEST_ROW
        )
        agrees = all(axis.extent == other.extent for other in earlier.values())
        if is_rows and agrees and axis in formula.index and buffer_of(step) not in buffers:
            is_hoisted = any(axis not in each.free for each in formula.reductions)
            if not is_hoisted and all(follows(load, axis) for load in formula.loads):
                return axis
    return None


def _by_rows(rows: dict[Tensor, Axis]) -> list[Step]:
    if not any(operand in rows for tensor in rows for operand in tensor.operands):
        return list(rows)
    count = next(iter(rows.values())).extent
    longest = max(
        upper(each.count)
        for tensor in rows
        for each in (tensor, *tensor.operands)
        if not each.constant
    )
    height = max(_ELEMENTS_IN_BAND * upper(count) // longest, 1)
    bands = Bands.of(ceil_divide(count, height))
    parts = []
    for tensor, axis in rows.items():
        assert tensor.formula is not None
        formula = cut(tensor.formula, Piece(axis, 0, count), bands.number * height, height)
        parts.append(replace(tensor, definition=formula))
    return [Together(tuple(rows), tuple(parts), bands)]
