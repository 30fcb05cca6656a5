"""What every kind of kernel provides."""

from abc import ABC, abstractmethod

from rushlight.compiler.ir.index import Index, product
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.language.memory import Pointer


class Kernel(ABC):
    name: str
    tasks: list[Index]
    """The extents of the outer loops. Any of their iterations may run on any thread."""
    work: Index
    """Roughly how many instructions all tasks take."""
    scratch_bytes: int = 0
    multiply_adds: int = 0

    @property
    def task_count(self) -> Index:
        return product(self.tasks)

    @abstractmethod
    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        """Generate the code of one task."""
