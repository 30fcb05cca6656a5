"""The step that stands for several tensors once they are fused into row tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from rushlight.compiler.graph.index import Index, Symbol, maximum
from rushlight.compiler.graph.method import Effect, Tensor


class RowTiles(NamedTuple):
    """Its symbols have no slots: the kernel that loops over the row tiles gives their values."""

    total: Index
    number: Symbol
    follows: Symbol
    """1 if the same thread has just computed the row tile before."""

    @staticmethod
    def of(count: Index) -> RowTiles:
        return RowTiles(count, Symbol(-1, 0, maximum(count - 1, 0)), Symbol(-2, 0, 1))


class Carry(NamedTuple):
    """`size` bytes of scratch that move back by `shift`, to `start`, for the next row tile."""

    start: int
    shift: int
    size: int


@dataclass(eq=False)
class FusionGroup(Effect):
    """Tensors that are computed a row tile at a time. Some may lie only in scratch."""

    whole: tuple[Tensor, ...]
    parts: tuple[Tensor, ...]
    """One row tile of each."""
    row_tiles: RowTiles
    carries: tuple[Carry, ...] = ()
    scratch_bytes: int = 0

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple({operand: None for part in self.parts for operand in part.operands})

    @property
    def written(self) -> tuple[Tensor, ...]:
        return self.parts

    def take_name(self, number: object) -> None:
        for place, (whole, part) in enumerate(zip(self.whole, self.parts, strict=True)):
            whole.name = part.name = f"t{number}_{place}"

    def __str__(self) -> str:
        lines = (f"{each} {each.definition}  # {each.origin}" for each in self.whole)
        return "\n    ".join([f"in {self.row_tiles.total} row tiles:", *lines])
