"""Makes one kernel of the steps that work along the same rows, while those are in the cache."""

from dataclasses import replace

from rushlight.compiler.graph.expression import CONTRACTIONS, Load
from rushlight.compiler.graph.index import Axis, ceil_divide, offset_of, upper
from rushlight.compiler.graph.method import Assign, Given, Guard, Method, Step, Tensor, buffer_of
from rushlight.compiler.graph.strides import rough_stride
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.fusion_group import FusionGroup, RowTiles
from rushlight.compiler.schedule.row_tiles import Piece, cut
from rushlight.compiler.target import Target

_LEAST_ROWS, _SHORTEST_ROW = 8, 32


def fuse_rows(method: Method, target: Target) -> None:
    """Norms, statistics and quantization that follow each other along the same rows."""
    if not target.threaded:
        return
    steps: list[Step] = []
    rows: dict[Tensor, Axis] = {}
    for step in method.steps:
        if _may_go_first(step):
            steps.append(step)
            continue
        axis = _row_axis(step, rows)
        if axis is None and rows:
            steps += _by_rows(rows, target.machine)
            rows = {}
            axis = _row_axis(step, rows)
        if axis is not None and isinstance(step, Tensor):
            rows[step] = axis
        else:
            steps.append(step)
    method.steps = steps + _by_rows(rows, target.machine)


def _may_go_first(step: Step) -> bool:
    """Whether a step touches no tensor's elements, and so need not part those around it."""
    if isinstance(step, Tensor):
        return step.definition == Given()
    return isinstance(step, Assign | Guard) and not step.operands


def _row_axis(step: Step, earlier: dict[Tensor, Axis]) -> Axis | None:
    """The axis along which a step reads each earlier tensor's rows, as they were written."""
    formula = step.formula if isinstance(step, Tensor) else None
    if not isinstance(step, Tensor) or formula is None or not formula.loads:
        return None
    if any(each.reducer in CONTRACTIONS or len(each.axes) > 1 for each in formula.reductions):
        return None  # neighbouring windows share their loads, and a row tile would part them
    buffers = {buffer_of(each): each for each in earlier}
    if buffer_of(step) in buffers:
        return None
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

    def is_shared(axis: Axis) -> bool:
        is_long = is_small or rough_stride(address, axis) >= _SHORTEST_ROW
        return (
            is_long
            and upper(axis.extent) >= _LEAST_ROWS
            and axis in formula.index
            and all(axis.extent == other.extent for other in earlier.values())
            and all(axis in each.free for each in formula.reductions)  # or each row tile repeats it
            and all(follows(load, axis) for load in formula.loads)
        )

    longest_first = sorted(formula.axes, key=lambda each: -upper(each.extent))
    return next(filter(is_shared, longest_first), None)


def _by_rows(rows: dict[Tensor, Axis], machine: Machine) -> list[Step]:
    if not any(operand in rows for tensor in rows for operand in tensor.operands):
        return list(rows)
    count = next(iter(rows.values())).extent
    longest = max(
        upper(each.count)
        for tensor in rows
        for each in (tensor, *tensor.operands)
        if not each.constant
    )
    # One row tile of float32 takes half of the first cache.
    height = max(machine.first_cache_bytes // 8 * upper(count) // longest, 1)
    row_tiles = RowTiles.of(ceil_divide(count, height))
    parts = []
    for tensor, axis in rows.items():
        assert tensor.formula is not None
        formula = cut(tensor.formula, Piece(axis, 0, count), row_tiles.number * height, height)
        parts.append(replace(tensor, definition=formula))
    return [FusionGroup(tuple(rows), tuple(parts), row_tiles)]
