"""The step that stands for several tensors once they are fused into bands."""

from dataclasses import dataclass
from typing import NamedTuple

from rushlight.compiler.ir.graph import Effect, Tensor
from rushlight.compiler.ir.index import Index, Symbol, maximum


class Bands(NamedTuple):
    """Its symbols have no slots: the kernel that loops over the bands gives their values."""

    total: Index
    number: Symbol
    follows: Symbol
    """1 if the same thread has just computed the band before."""

    @staticmethod
    def of(count: Index) -> Bands:
        return Bands(count, Symbol(-1, 0, maximum(count - 1, 0)), Symbol(-2, 0, 1))


class Carry(NamedTuple):
    """`size` bytes of scratch that move back by `shift`, to `start`, for the next band."""

    start: int
    shift: int
    size: int


@dataclass(eq=False)
class Together(Effect):
    """Tensors that are computed a band of rows at a time. Some may lie only in scratch."""

    whole: tuple[Tensor, ...]
    parts: tuple[Tensor, ...]
    """One band of each."""
    bands: Bands
    carries: tuple[Carry, ...] = ()
    scratch_bytes: int = 0

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple({operand: None for part in self.parts for operand in part.operands})

    @property
    def written(self) -> tuple[Tensor, ...]:
        return self.parts

    def __str__(self) -> str:
        lines = (f"{each} {each.definition}  # {each.origin}" for each in self.whole)
        return "\n    ".join([f"in {self.bands.total} bands:", *lines])
