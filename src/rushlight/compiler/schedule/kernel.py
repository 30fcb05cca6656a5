"""What the scheduler knows of a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.index import Axis, Index, Symbol, clamp, prod
from rushlight.compiler.schedule.fusion_group import Carry, RowTiles
from rushlight.compiler.schedule.nest import Read
from rushlight.compiler.support import MOST_THREADS
from rushlight.compiler.target import Target


class Kernel:
    name: str
    tasks: list[Index]
    """The extents of the outer loops. Any of their iterations may run on any thread."""
    work: Index
    """Roughly how many instructions all tasks take."""
    scratch_bytes: int = 0
    multiply_adds: Index = 0
    runs: Index = 1
    """1 at the sizes that it is for, and 0 at the others."""
    is_alternative = False
    """It stands in for the kernel before it, at some sizes."""
    writes_once = False
    """No element is computed twice, so it may replace the one that it comes from."""

    @property
    def task_count(self) -> Index:
        return prod(self.tasks)

    def touched(self, task: Sequence[Index]) -> list[Read]:
        """What a task writes, then all that it reads. A kernel need not say."""
        return []


class RowCall(NamedTuple):
    """A routine in terms of addresses."""

    function: Callable[..., None]
    axes: tuple[Axis, ...]
    rows: tuple[Read, ...]
    """The first element of the result's row, then of each operand's."""
    length: Index
    arguments: tuple[Any, ...]


class Fusion(NamedTuple):
    """A fusion group in terms of kernels."""

    members: tuple[tuple[Any, Index], ...]
    """Each kernel, and its count of tasks within a row tile."""
    row_tiles: RowTiles
    carries: tuple[Carry, ...]
    in_scratch: frozenset[int]
    """The operands that each thread keeps for itself."""
    window_bytes: int


def with_few_rows(
    usual: Kernel, height: Index, few: int, make_other: Callable[[], Kernel]
) -> list[Kernel]:
    """Adds a kernel for heights of up to `few`, if they can occur, as when a model decodes."""
    usual.runs = clamp(height - few, 0, 1) if few else 1
    if usual.runs == 1:
        return [usual]
    other = make_other()
    other.runs, other.is_alternative = 1 - usual.runs, usual.runs != 0
    return [usual, other]


def thread_count(target: Target) -> Index:
    return Symbol(int(Slot.THREADS), 1, MOST_THREADS) if target.threaded else 1


def helper_tasks(target: Target) -> Index:
    """Enough for the threads beside the caller's to even out their loads."""
    return (thread_count(target) - 1) * target.machine.tasks_for_each_helper


def even_part(number: Index, parts: Index, total: Index) -> tuple[Index, Index]:
    """Where one of so many parts starts and ends."""
    return number * total // parts, (number + 1) * total // parts
