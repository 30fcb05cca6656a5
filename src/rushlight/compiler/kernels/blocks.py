"""Tasks for kernels that prepare a block of rows once, and then use it for many columns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from rushlight.compiler.ir.index import Index, ceil_divide, maximum, minimum, product, upper
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import thread_count
from rushlight.compiler.target import Target


class Blocks:
    """Even blocks of up to `most` rows. Columns are divided only if threads would be idle."""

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
        wanted = ceil_divide(threads, maximum(product(outer) * self._row_blocks, 1))
        self._column_blocks = minimum(wanted, columns)
        self.tasks = [*outer, self._column_blocks, self._row_blocks]

    def rows(self, code: Evaluator, task: Sequence[Index]) -> tuple[Index, Index]:
        """A task's first row, and how many it has."""
        ends = (n * self._rows // self._row_blocks for n in (task[-1], task[-1] + 1))
        first, end = map(code.word, ends)
        return code.bind(first, self._rows), code.bind(end - first, self.most + 1)

    def columns(self, code: Evaluator, task: Sequence[Index]) -> AbstractContextManager[Index]:
        """A loop over a task's columns."""
        ends = (n * self._columns // self._column_blocks for n in (task[-2], task[-2] + 1))
        return code.loop(self._columns, *ends)
