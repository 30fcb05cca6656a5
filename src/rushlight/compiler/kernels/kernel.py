"""What every kind of kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from rushlight.compiler.ir.index import Index, product
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.nest import Read
from rushlight.compiler.language.memory import Pointer

LINE_BYTES = 64
"""A line of the cache."""


class Kernel(ABC):
    name: str
    tasks: list[Index]
    """The extents of the outer loops. Any of their iterations may run on any thread."""
    work: Index
    """Roughly how many instructions all tasks take."""
    scratch_bytes: int = 0
    multiply_adds: Index = 0
    is_alternative = False
    """It stands in for the kernel before it, at some sizes."""
    height: Index = 1
    """The rows of a product."""
    few_rows: int = 0
    """Up to this height, a kernel that takes one row at a time is quicker."""
    writes_once = False
    """No element is computed twice, so it may replace the one that it comes from."""

    @property
    def task_count(self) -> Index:
        return product(self.tasks)

    def touched(self, task: Sequence[Index]) -> list[Read]:
        """What a task writes, then all that it reads. A kernel need not say."""
        return []

    @abstractmethod
    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        """Generate the code of one task."""
