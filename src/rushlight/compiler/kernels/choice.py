"""Chooses the kernels that carry out each step."""

from typing import NamedTuple

from rushlight.compiler.ir.expression import Expr
from rushlight.compiler.ir.graph import (
    Effect,
    Formula,
    Method,
    Routine,
    Shape,
    Step,
    Store,
    Tensor,
    Update,
    axes_for,
    formula_over,
)
from rushlight.compiler.ir.index import Axis, Index, minimum, product
from rushlight.compiler.kernels.attention import Attention
from rushlight.compiler.kernels.integer_product import IntegerProduct
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.loops import Loops
from rushlight.compiler.kernels.nest import Lowering, Nest
from rushlight.compiler.kernels.product import Product
from rushlight.compiler.kernels.rows import RowCall, Rows
from rushlight.compiler.kernels.window import Window
from rushlight.compiler.target import Target


class Launch(NamedTuple):
    kernel: Kernel
    operands: Lowering
    tasks: Index

    def may_join(self, leader: "Launch") -> bool:
        """Whether this only fills another part of the leader's buffer, as with a margin."""
        (result, *operands), (led, *_) = self.operands.tensors, leader.operands.tensors
        assert result.place and led.place
        is_fill = not operands and not self.operands.problems and result.formula is not None
        return is_fill and result.place.buffer is led.place.buffer


def _copying(value: Tensor, corner: Shape) -> Formula:
    def point(*i: Index) -> tuple[Shape, Expr]:
        return tuple(start + step for start, step in zip(corner, i, strict=True)), value[i]

    return formula_over(value.shape, value.dtype, point)


class Chooser:
    """Keeps one kernel for each distinct computation."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._kernels: dict[Nest | RowCall, Kernel] = {}

    def schedule(self, method: Method) -> list[list[Launch] | Effect]:
        """The effects, and between them groups of launches that threads share out together.

        A margin goes with the interior, so that each core fills the lines that it will read.
        """
        planned: list[list[Launch] | Effect] = []
        for step in method.steps:
            for launch in self._launches(step):
                group = planned[-1] if planned else None
                if self._target.threaded and isinstance(group, list) and launch.may_join(group[0]):
                    group.append(launch)
                else:
                    planned.append([launch])
            if isinstance(step, Effect):
                planned.append(step)
        return planned

    def _launches(self, step: Step) -> list[Launch]:
        if isinstance(step, Store):
            parts = zip(step.variables, step.tensors, step.corners, strict=True)
            found = [self._launch(to, _copying(value, corner)) for to, value, corner in parts]
        else:
            found = [self._launch(step, step.definition)] if isinstance(step, Tensor) else []
        return [launch for launch in found if launch is not None and launch.tasks != 0]

    def _launch(self, tensor: Tensor, definition: object) -> Launch | None:
        lowering = Lowering()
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
                return None
        if computation not in self._kernels:
            self._kernels[computation] = self._choose(computation)
        elements = product(axis.extent for axis in computation.axes)
        kernel = self._kernels[computation]
        return Launch(kernel, lowering, kernel.task_count * minimum(elements, 1))

    def _choose(self, computation: Nest | RowCall) -> Kernel:
        if isinstance(computation, RowCall):
            return Rows(computation)
        if computation.tilings:
            if len(computation.tilings) > 1:
                return Attention(computation, self._target)
            kind = IntegerProduct if computation.tilings[0].dot else Product
            return kind(computation, self._target)
        if Window.suits(computation):
            return Window(computation, self._target)
        return Loops(computation, self._target)
