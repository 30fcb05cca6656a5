"""Divides a kernel into tasks by the count of threads, where each task has a cost of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.graph.index import Index, ceil_divide, maximum, minimum, prod, upper
from rushlight.compiler.schedule.kernel import even_part, thread_count
from rushlight.compiler.target import Target


class Blocks:
    """Even blocks of up to `most` rows, each prepared once and then used for many columns.

    Columns are divided only if threads would be idle.
    """

    def __init__(
        self, outer: Sequence[Index], rows: Index, most: int, columns: Index, target: Target
    ) -> None:
        self._rows, self._columns, threads = rows, columns, thread_count(target)
        self.most = max(min(most, upper(rows)), 1)
        fewest = ceil_divide(rows, self.most)
        # A count that the threads divide, where there are enough blocks to choose it.
        shared = minimum(
            maximum(fewest - 1, 0) * threads + 1, ceil_divide(fewest, threads) * threads
        )
        self._row_blocks = minimum(shared, rows)
        wanted = ceil_divide(threads, maximum(prod(outer) * self._row_blocks, 1))
        self._column_blocks = minimum(wanted, columns)
        self.tasks = [*outer, self._column_blocks, self._row_blocks]

    def rows(self, code: Evaluator, task: Sequence[Index]) -> tuple[Index, Index]:
        """A task's first row, and how many it has."""
        first, end = map(code.word, even_part(task[-1], self._row_blocks, self._rows))
        return code.bind(first, self._rows), code.bind(end - first, self.most + 1)

    def columns(self, code: Evaluator, task: Sequence[Index]) -> AbstractContextManager[Index]:
        """A loop over a task's columns."""
        return code.loop(self._columns, *even_part(task[-2], self._column_blocks, self._columns))
