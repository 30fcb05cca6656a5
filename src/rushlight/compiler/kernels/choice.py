"""Chooses the kernels that carry out each step."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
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
from rushlight.compiler.ir.index import Axis, Index, clamp, minimum, product
from rushlight.compiler.ir.together import Together
from rushlight.compiler.kernels.attention_products import DirectAttention, TiledAttention
from rushlight.compiler.kernels.fused import Fused, Fusion
from rushlight.compiler.kernels.integer_product import IntegerProduct
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.loops import Loops
from rushlight.compiler.kernels.nest import Lowering, Nest
from rushlight.compiler.kernels.product import Product
from rushlight.compiler.kernels.rows import RowCall, Rows
from rushlight.compiler.kernels.sparse_product import SparseProduct
from rushlight.compiler.kernels.window import Window
from rushlight.compiler.kernels.winograd import Winograd
from rushlight.compiler.target import Target

Choice = tuple[Kernel, Index]
"""A kernel, and 1 for the sizes that it runs at or else 0."""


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
        assert result.place and led.place
        is_fill = not operands and not self.operands.problems and result.formula is not None
        return is_fill and result.place.buffer is led.place.buffer


def _is_in_scratch(tensor: Tensor) -> bool:
    return tensor.place is not None and tensor.place.buffer.slot == Slot.SCRATCH


def _copying(value: Tensor, corner: Shape) -> Formula:
    def point(*i: Index) -> tuple[Shape, Expr]:
        return tuple(start + step for start, step in zip(corner, i, strict=True)), value[i]

    return formula_over(value.shape, value.dtype, point)


class Chooser:
    """Keeps one kernel for each distinct computation."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._kernels: dict[Nest | RowCall | Fusion, list[Choice]] = {}
        self._known: dict[Step, list[Launch]] = {}

    def schedule(self, method: Method) -> list[list[Launch] | Effect]:
        """The effects, and between them groups of launches that threads share out together.

        A margin goes with the interior, so that each core fills the lines that it will read.
        """
        planned: list[list[Launch] | Effect] = []
        for step in method.steps:
            for launch in self.launches(step):
                group = planned[-1] if planned else None
                if self.target.threaded and isinstance(group, list) and launch.may_join(group[0]):
                    group.append(launch)
                else:
                    planned.append([launch])
            if isinstance(step, Effect) and not isinstance(step, Together):
                planned.append(step)
        return planned

    def launches(self, step: Step) -> list[Launch]:
        if step not in self._known:
            self._known[step] = self._launches(step)
        return self._known[step]

    def _launches(self, step: Step) -> list[Launch]:
        if isinstance(step, Together):
            found = [[self._fused(step)]]
        elif isinstance(step, Store):
            parts = zip(step.variables, step.tensors, step.corners, strict=True)
            found = [self._launch(to, _copying(value, corner)) for to, value, corner in parts]
        else:
            found = [self._launch(step, step.definition)] if isinstance(step, Tensor) else []
        return [launch for launches in found for launch in launches if launch.tasks != 0]

    @cached_property
    def _serial(self) -> Chooser:
        return Chooser(self.target._replace(threaded=False))

    def _fused(self, step: Together) -> Launch:
        lowering, members = Lowering(), []
        lowering.tensors[step.whole[-1]] = 0  # it stands for the result
        for part in step.parts:
            for kernel, _, tasks in self._serial._launch(part, part.definition, lowering):
                members.append((kernel, tasks))
        own = frozenset(n for each, n in lowering.tensors.items() if _is_in_scratch(each))
        fusion = Fusion(tuple(members), step.bands, step.carries, own, step.scratch_bytes)
        if fusion not in self._kernels:
            apart = (self.launches(each) for each in step.whole if each.operands)
            whole = [launches[0].kernel for launches in apart if launches]
            self._kernels[fusion] = [(Fused(fusion, whole, self.target), 1)]
        ((kernel, _),) = self._kernels[fusion]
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
            self._kernels[computation] = self._choose(computation)
        elements = product(axis.extent for axis in computation.axes)
        return [
            Launch(kernel, lowering, kernel.task_count * minimum(elements, 1) * runs)
            for kernel, runs in self._kernels[computation]
        ]

    def _choose(self, computation: Nest | RowCall) -> list[Choice]:
        if isinstance(computation, RowCall):
            return [(Rows(computation), 1)]
        if not computation.tilings:
            plain = Window if Window.suits(computation) else Loops
            return [(plain(computation, self.target), 1)]
        if computation.tilings[0].windows:
            return [(Winograd(computation, self.target), 1)]
        if computation.tilings[0].sparse:
            return [(SparseProduct(computation, self.target), 1)]
        tiled, by_rows = self._products(computation)
        many = clamp(tiled.height - tiled.few_rows, 0, 1) if tiled.few_rows else 1
        if many == 1:
            return [(tiled, 1)]
        single = by_rows()
        single.is_alternative = many != 0
        return [(tiled, many), (single, 1 - many)]

    def _products(self, nest: Nest) -> tuple[Kernel, Callable[[], Kernel]]:
        """The kernel for many rows, and what makes the one for a few."""
        if len(nest.tilings) > 1:
            return TiledAttention(nest, self.target), partial(DirectAttention, nest, self.target)
        kind = IntegerProduct if nest.tilings[0].dot else Product
        return kind(nest, self.target), partial(kind, nest, self.target, few_rows=True)
