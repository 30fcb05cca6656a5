"""What an algorithm offers the chooser, and what the chooser leaves in the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import Axis
from rushlight.compiler.graph.method import Formula, Tensor
from rushlight.compiler.schedule.kernel import Fusion, Kernel, RowCall
from rushlight.compiler.schedule.nest import Nest
from rushlight.compiler.target import Target


@dataclass(frozen=True)
class Tiling(ABC):
    """A register tile: rows of the result, by vectors of its columns.

    Each algorithm has its own kind, with whatever else its kernels must know.
    """

    rows: int
    vectors: int
    has_own_blocks: ClassVar[bool] = False
    """Its kernel divides the rows itself, so no row tile may cut across them."""

    @abstractmethod
    def kernels(self, nest: Nest, target: Target) -> Sequence[Kernel]:
        """The kernel, and any that stands in for it at some sizes."""


@dataclass(frozen=True)
class Tiled(Contraction):
    """A contraction whose operands are packed for a tile."""

    n: Axis
    tiling: Tiling

    def __str__(self) -> str:
        return f"{super().__str__()}\n    by {self.tiling}"


def tiled(node: Contraction, total: Expr, tiling: Tiling) -> Tiled:
    """`total` finds the node's sum from the packed operands."""
    assert node.n is not None
    return Tiled(node.axes, node.index, node.epilogue(total), node.batch, node.m, node.n, tiling)


class Candidate(NamedTuple):
    """One way to compute a contraction."""

    cycles: float
    weight_bytes: float
    """Without the padding of its panels."""
    pack: Callable[[], Formula]
    """Gives the tensor's new definition, which reads packed operands."""
    is_exact: bool = True
    """It sums term by term, so that zeros and whole numbers give exact results."""


class Algorithm(NamedTuple):
    name: str
    candidates: Callable[[Tensor, Contraction, Target], Iterable[Candidate]]
    optional: bool = False
    """Another algorithm always has a candidate where this one does, so it may be skipped."""


class Backend(NamedTuple):
    """The algorithms for contractions, and what makes the kernel for each other kind of step."""

    algorithms: Sequence[Algorithm]
    formula_kernel: Callable[[Nest, Target], Kernel]
    routine_kernel: Callable[[RowCall], Kernel]
    fused_kernel: Callable[[Fusion, Sequence[Kernel], Target], Kernel]
