"""What every kernel for a CPU provides."""

from abc import ABC, abstractmethod

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.tile import Point
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.expression import work
from rushlight.compiler.graph.index import Index, minimum, size_of, unflatten
from rushlight.compiler.schedule.algorithm import Tiled
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.nest import Nest
from rushlight.compiler.target import Target


class CpuKernel(Kernel, ABC):
    @abstractmethod
    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        """Generate the code of one task."""


class ContractionKernel(CpuKernel):
    def __init__(self, nest: Nest, target: Target) -> None:
        assert isinstance(nest.contraction, Tiled)
        self._node, self._destination = nest.contraction, nest.destination
        self._batch, self._column = self._node.batch, self._node.n
        self._machine = target.machine
        self._lanes = target.lanes_of(self._node.reduction.dtype.itemsize)
        self.height = size_of(self._node.m)
        self.work = work(nest.destination, nest.body) // self._lanes
        self.multiply_adds = size_of(nest.axes + self._node.k)

    def _row(self, batch: Point, position: Index) -> Point:
        """The indices of a row. Past the end, the last row is computed again."""
        extents = [axis.extent for axis in self._node.m]
        indices = unflatten(minimum(position, self.height - 1), extents)
        return batch | dict(zip(self._node.m, indices, strict=True))

    def _store(self, code: Evaluator, point: Point, total: Value) -> None:
        """Apply the epilogue to a sum, and store the result."""
        code.finish(self._destination, self._node.body, self._node.reduction, total, point)
