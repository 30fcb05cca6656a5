"""Several kernels as one. A task takes a run of bands through them all, with no barrier between."""

from collections.abc import Sequence
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.ir.index import Index, Symbol, minimum, total
from rushlight.compiler.ir.together import Bands, Carry
from rushlight.compiler.kernels.blocks import even_part, helper_tasks, thread_count
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.language.memory import Pointer
from rushlight.compiler.target import Target

_FIRST_SCRATCH = Symbol(int(Slot.SCRATCH), -(1 << 63), (1 << 63) - 1)
"""The address of the first thread's scratch, where the operands' table points."""


class Fusion(NamedTuple):
    """What tells one fused kernel from another."""

    members: tuple[tuple[Kernel, Index], ...]
    """Each kernel, and its count of tasks within a band."""
    bands: Bands
    carries: tuple[Carry, ...]
    in_scratch: frozenset[int]
    """The operands that each thread keeps for itself."""
    window_bytes: int


class Fused(Kernel):
    def __init__(self, fusion: Fusion, whole: Sequence[Kernel], target: Target) -> None:
        """`whole` are the kernels as they would be without bands."""
        self._fusion, count = fusion, fusion.bands.total
        # Each run of bands computes its first border again, so there are few: two for each thread.
        runs = minimum(helper_tasks(target) + 1, 2 * thread_count(target))
        self.tasks = [minimum(runs, count) if fusion.carries else count]
        self.work = total(each.work for each in whole)
        self.multiply_adds = total(each.multiply_adds for each in whole)
        self.scratch_bytes = fusion.window_bytes + max(k.scratch_bytes for k, _ in fusion.members)
        self.name = "+".join(each.name for each in whole)

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        members, bands, carries, in_scratch, window_bytes = self._fusion
        first, end = map(code.word, even_part(task[0], self.tasks[0], bands.total))
        distance = code.word(scratch.address()) - code.word(_FIRST_SCRATCH)
        with code.function.loop(first, end) as band:
            follows = band > first
            with code.function.when(follows):
                for start, shift, size in carries:
                    (scratch + start).move_from(scratch + (start + shift), size)
            known = {bands.number: band, bands.follows: follows}
            moved = dict.fromkeys(in_scratch, distance)
            for kernel, tasks in members:
                count = code.knowing(known, moved).word(tasks)
                # Loads leave their loops, so a kernel with no rows in this band must not start.
                with code.function.when(count > 0):
                    inner = code.knowing(known, moved)
                    with inner.tasks(kernel.tasks, inner.word(0), count) as part:
                        kernel.emit(inner, part, scratch + window_bytes)
