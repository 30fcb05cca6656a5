"""Non-maximum suppression of boxes."""

from rushlight.compiler.dtypes import BOOL, FLOAT64, INT64, is_float, working_type
from rushlight.compiler.graph.index import upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import require, require_equal, require_same_shape
from rushlight.compiler.graph.operators.indexing import index_select, scatter
from rushlight.compiler.graph.operators.reductions import by_rows
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.sorting import ranking, search_sorted
from rushlight.compiler.graph.operators.vector_loops import by_vectors
from rushlight.compiler.graph.operators.views import converted, reshape, transpose
from rushlight.compiler.graph.primitives import where
from rushlight.compiler.graph.primitives.language import Pointer, Value
from rushlight.compiler.graph.primitives.maths import at_least, at_most


def _area(box: list[Value]) -> Value:
    left, top, right, bottom = box
    return (right - left) * (bottom - top)


def _intersection_over_union(a: list[Value], b: list[Value]) -> Value:
    def shared(axis: int) -> Value:
        length = at_most(a[axis + 2], b[axis + 2]) - at_least(a[axis], b[axis])
        return where(length > 0, length, 0)

    intersection = shared(0) * shared(1)
    return intersection / (_area(a) + _area(b) - intersection)


def _suppress(
    kept: Pointer, sides: Pointer, ends: Pointer, threshold: Pointer, count: Value
) -> None:
    """`sides` has every box's left side, then every top, and so on. A box that is still kept
    suppresses those after it, up to the end of its class."""
    code, limit = kept.function, threshold[0]

    def box(number: Value, lanes: int) -> list[Value]:
        return [(sides + (count * side + number)).load(lanes) for side in range(4)]

    with code.loop(0, count) as number:
        kept[number] = True
    with code.loop(0, count) as number, code.when(kept[number]):
        best = box(number, 1)

        def compare(other: Value, lanes: int) -> None:
            overlap = _intersection_over_union(best, box(other, lanes)).astype(FLOAT64)
            kept[other] = (kept + other).load(lanes) & ~(overlap > limit)

        by_vectors(number + 1, ends[number], sides.dtype, compare)


def _survivors(boxes: Tensor, ends: Tensor, threshold: float) -> Tensor:
    count = boxes.shape[0]
    sides = reshape(converted(transpose(boxes, 0, 1), working_type(boxes.dtype)), [4 * count])
    limit = compute([1], FLOAT64, lambda _: threshold)
    return by_rows(_suppress, count, BOOL, sides, ends, limit, count, sweeps=upper(count))


@operator("rushlight::nms_mask.out")
def nms_mask(boxes: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    """Which boxes no earlier survivor of their class overlaps by more than the threshold."""
    require(boxes.rank == 2 and is_float(boxes.dtype), "it takes a matrix of floats")
    require_equal(boxes.shape[1], 4, "a box's coordinates and 4")
    count = boxes.shape[0]
    if classes is None:
        return _survivors(boxes, compute([count], INT64, lambda _: count), threshold)
    require_same_shape(classes.shape, [count], "the classes and the boxes")
    by_class = ranking(classes, count)
    classes = index_select(classes, 0, by_class)
    ends = search_sorted(classes, classes, right=True)
    kept = _survivors(index_select(boxes, 0, by_class), ends, threshold)
    return scatter(kept, 0, by_class, kept)
