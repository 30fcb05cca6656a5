"""Finds the kernels that carry out each step of a graph that is laid out."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import Axis, Index, minimum, size_of
from rushlight.compiler.graph.method import (
    Formula,
    Method,
    Routine,
    Shape,
    Step,
    Store,
    Tensor,
    Update,
    axes_for,
    buffer_of,
    formula_over,
)
from rushlight.compiler.schedule.algorithm import Backend, Tiled
from rushlight.compiler.schedule.fusion_group import FusionGroup
from rushlight.compiler.schedule.kernel import Fusion, Kernel, RowCall
from rushlight.compiler.schedule.nest import Lowering, Nest
from rushlight.compiler.target import Target


class Launch(NamedTuple):
    kernel: Kernel
    operands: Lowering
    tasks: Index

    @property
    def result(self) -> Tensor:
        return next(iter(self.operands.tensors))

    def may_join(self, leader: Launch) -> bool:
        """Whether this only fills another part of the leader's buffer, as with a margin."""
        (result, *operands), (led, *_) = self.operands.tensors, leader.operands.tensors
        is_fill = not operands and not self.operands.problems and result.formula is not None
        return is_fill and buffer_of(result) is buffer_of(led)

    def __str__(self) -> str:
        result, *operands = (f"{each.name} {buffer_of(each)}" for each in self.operands.tensors)
        call = f"{self.kernel.name}({', '.join(operands)})"
        return f"{result} = {call} in {self.tasks} tasks  # {self.result.origin}"


def _is_in_scratch(tensor: Tensor) -> bool:
    return buffer_of(tensor).slot == Slot.SCRATCH


def _copying(value: Tensor, corner: Shape) -> Formula:
    def point(*i: Index) -> tuple[Shape, Expr]:
        return tuple(start + step for start, step in zip(corner, i, strict=True)), value[i]

    return formula_over(value.shape, value.dtype, point)


class Launcher:
    """Keeps one kernel for each distinct computation."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend, self.target = backend, target
        self._kernels: dict[Nest | RowCall | Fusion, Sequence[Kernel]] = {}
        self._known: dict[Step, list[Launch]] = {}

    def launches_of(self, method: Method) -> dict[Step, list[Launch]]:
        return {step: self.launches(step) for step in method.steps}

    def launches(self, step: Step) -> list[Launch]:
        if step not in self._known:
            self._known[step] = self._launches(step)
        return self._known[step]

    def _launches(self, step: Step) -> list[Launch]:
        if isinstance(step, FusionGroup):
            found = [[self._fused(step)]]
        elif isinstance(step, Store):
            parts = zip(step.variables, step.tensors, step.corners, strict=True)
            found = [self._launch(to, _copying(value, corner)) for to, value, corner in parts]
        else:
            found = [self._launch(step, step.definition)] if isinstance(step, Tensor) else []
        return [launch for launches in found for launch in launches if launch.tasks != 0]

    @cached_property
    def _serial(self) -> Launcher:
        return Launcher(self._backend, self.target._replace(threaded=False))

    def _fused(self, step: FusionGroup) -> Launch:
        lowering, members = Lowering(), []
        lowering.tensors[step.whole[-1]] = 0  # it stands for the result
        for part in step.parts:
            for kernel, _, tasks in self._serial._launch(part, part.definition, lowering):
                members.append((kernel, tasks))
        own = frozenset(n for each, n in lowering.tensors.items() if _is_in_scratch(each))
        fusion = Fusion(tuple(members), step.row_tiles, step.carries, own, step.scratch_bytes)
        if fusion not in self._kernels:
            apart = (self.launches(each) for each in step.whole if each.operands)
            whole = [launches[0].kernel for launches in apart if launches]
            self._kernels[fusion] = [self._backend.fused_kernel(fusion, whole, self.target)]
        (kernel,) = self._kernels[fusion]
        return Launch(kernel, lowering, kernel.task_count)

    def _launch(
        self, tensor: Tensor, definition: object, lowering: Lowering | None = None
    ) -> list[Launch]:
        lowering = lowering or Lowering()
        computation: Nest | RowCall
        match definition:
            case Formula() if tensor.count != 0:
                computation = lowering.nest(tensor, definition)
            case Update(_, formula, combine):
                computation = lowering.nest(tensor, formula, combine, may_collide=True)
            case Routine(function, operands, arguments):
                row = axes_for(tensor.shape[:-1])
                rows = tuple(lowering.read(each, (*row, 0)) for each in (tensor, *operands))
                axes = tuple(each for each in row if isinstance(each, Axis))
                computation = RowCall(function, axes, rows, operands[0].shape[-1], arguments)
            case _:
                return []
        if computation not in self._kernels:
            self._kernels[computation] = self._kernels_for(computation)
        elements = size_of(computation.axes)
        return [
            Launch(kernel, lowering, kernel.task_count * minimum(elements, 1) * kernel.runs)
            for kernel in self._kernels[computation]
        ]

    def _kernels_for(self, computation: Nest | RowCall) -> Sequence[Kernel]:
        if isinstance(computation, RowCall):
            return [self._backend.routine_kernel(computation)]
        if isinstance(computation.contraction, Tiled):
            return computation.contraction.tiling.kernels(computation, self.target)
        return [self._backend.formula_kernel(computation, self.target)]
