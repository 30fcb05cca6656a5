"""What must hold of a plan. It is played through, so nothing relies on the planner's lifetimes."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.method import Buffer, Effect, Jump, Label, Step, Tensor, buffer_of
from rushlight.compiler.graph.verify import expect
from rushlight.compiler.schedule.fusion_group import FusionGroup
from rushlight.compiler.schedule.memory import weights_of
from rushlight.compiler.schedule.plan import Dispatch, Plan


def verify_plan(plan: Plan) -> None:
    for tensor in plan.method.tensors:
        is_chosen = type(tensor.definition) is not Contraction
        expect(is_chosen and tensor.place, tensor, "has no algorithm, or no place")
    weights = (each for each in weights_of(plan.method) if each.slot == Slot.WEIGHTS)
    for before, after in pairwise(sorted(weights, key=_span)):
        expect(_span(before)[1] <= after.offset, after, "lies over other weights")
    intact: set[Buffer] = set()
    first_writers: dict[Buffer, Dispatch | Effect] = {}
    for step in _as_run(plan):
        read, written = _buffers_of(step)
        expect(read <= intact, step, "reads a buffer that is overwritten, or not yet written")
        for buffer in written:
            is_inside = 0 <= buffer.offset <= plan.arena.size - buffer.size
            expect(is_inside and buffer.offset % plan.arena.alignment == 0, buffer, "is misplaced")
            is_first = first_writers.setdefault(buffer, step) is step
            expect(is_first or buffer in intact, step, "adds to a buffer that is overwritten")
            covered = {other for other in intact - {buffer} if _overlap(buffer, other)}
            for operand in covered & read:
                expect(_may_lie_over(plan, step, buffer, operand), step, "spoils its own operand")
            intact = intact - covered | {buffer}


def _as_run(plan: Plan) -> Iterator[Dispatch | Effect]:
    """The steps in order, with each loop's body a second time."""
    labels: dict[Step, int] = {}
    for position, step in enumerate(plan.steps):
        yield step
        if isinstance(step, Label):
            labels[step] = position
        elif isinstance(step, Jump) and step.label in labels:
            yield from plan.steps[labels[step.label] : position + 1]


def _buffers_of(step: Dispatch | Effect) -> tuple[set[Buffer], set[Buffer]]:
    """Those of the arena that a step reads, and those that it writes."""
    source = step.source if isinstance(step, Dispatch) else step
    written = (source,) if isinstance(source, Tensor) else source.written
    read, made = _in_arena(source.operands), _in_arena(written)
    return read - made if isinstance(source, FusionGroup) else read, made


def _in_arena(tensors: Iterable[Tensor]) -> set[Buffer]:
    return {
        buffer for buffer in map(buffer_of, tensors) if buffer.slot == Slot.ARENA and buffer.size
    }


def _span(buffer: Buffer) -> tuple[int, int]:
    return buffer.offset, buffer.offset + buffer.size


def _overlap(one: Buffer, other: Buffer) -> bool:
    return max(one.offset, other.offset) < min(_span(one)[1], _span(other)[1])


def _may_lie_over(plan: Plan, step: Dispatch | Effect, result: Buffer, operand: Buffer) -> bool:
    if not isinstance(step, Dispatch):
        return False
    distance, leeway = result.offset - operand.offset, plan.arena.leeway(result, operand)
    in_order = distance >= leeway.above if step.backwards else distance <= leeway.below
    return in_order or distance == leeway.exactly
