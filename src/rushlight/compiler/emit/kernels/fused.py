"""Several kernels as one. A task takes a run of row tiles through them all, with no barrier."""

from collections.abc import Sequence

from rushlight.compiler.artifact import Slot
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import CpuKernel
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.graph.index import Index, Symbol, minimum, total
from rushlight.compiler.schedule.kernel import Fusion, Kernel, even_part, helper_tasks, thread_count
from rushlight.compiler.target import Target

_FIRST_SCRATCH = Symbol(int(Slot.SCRATCH), -(1 << 63), (1 << 63) - 1)
"""The address of the first thread's scratch, where the operands' table points."""


class Fused(CpuKernel):
    def __init__(self, fusion: Fusion, whole: Sequence[Kernel], target: Target) -> None:
        """`whole` are the kernels as they would be without row tiles."""
        self._fusion, count = fusion, fusion.row_tiles.total
        # Each run computes its first border again, so there are few: two for each thread.
        runs = minimum(helper_tasks(target) + 1, 2 * thread_count(target))
        self.tasks = [minimum(runs, count) if fusion.carries else count]
        self.work = total(each.work for each in whole)
        self.multiply_adds = total(each.multiply_adds for each in whole)
        self.scratch_bytes = fusion.window_bytes + max(k.scratch_bytes for k, _ in fusion.members)
        self.name = "+".join(each.name for each in whole)

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        members, row_tiles, carries, in_scratch, window_bytes = self._fusion
        first, end = map(code.word, even_part(task[0], self.tasks[0], row_tiles.total))
        distance = code.word(scratch.address()) - code.word(_FIRST_SCRATCH)
        with code.function.loop(first, end) as row_tile:
            follows = row_tile > first
            with code.function.when(follows):
                for start, shift, size in carries:
                    (scratch + start).move_from(scratch + (start + shift), size)
            known = {row_tiles.number: row_tile, row_tiles.follows: follows}
            moved = dict.fromkeys(in_scratch, distance)
            for kernel, tasks in members:
                count = code.knowing(known, moved).word(tasks)
                # Loads leave their loops, so a kernel with no rows in this row tile must not start.
                with code.function.when(count > 0):
                    inner = code.knowing(known, moved)
                    with inner.tasks(kernel.tasks, inner.word(0), count) as part:
                        kernel.emit(inner, part, scratch + window_bytes)
