"""Matmuls, convolutions and attention as one kind of node, whose axes have names."""

from dataclasses import dataclass, field, replace
from typing import Self

from rushlight.compiler.dtypes import BOOL, DType
from rushlight.compiler.graph import term
from rushlight.compiler.graph.expression import CONTRACTIONS, DOT, Expr, Reduce
from rushlight.compiler.graph.index import Axis
from rushlight.compiler.graph.method import Formula, spliced
from rushlight.compiler.graph.quantization import as_dequantized
from rushlight.compiler.graph.term import find


@dataclass(frozen=True)
class Contraction(Formula):
    """`result[batch, m, n] = epilogue(sum over k of left[batch, m, k] * right[batch, k, n])`.

    A convolution's positions are its `m`, its filters its `n`, and its taps and channels its `k`.
    In attention, `left` is the score whose softmax weights `right`, and `k` runs along the keys.
    """

    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: Axis | None
    """None where no two results share their left operand, as in a depthwise convolution."""
    in_integers: bool = field(default=False, compare=False, kw_only=True)
    """Both operands are bytes with scales, which may be applied after an integer sum."""

    @property
    def reduction(self) -> Reduce:
        return self.reductions[0]

    @property
    def k(self) -> tuple[Axis, ...]:
        return self.reduction.axes

    @property
    def left(self) -> Expr:
        return self.reduction.operands[0]

    @property
    def right(self) -> Expr:
        return self.reduction.operands[1]

    @property
    def is_attention(self) -> bool:
        return self.reduction.reducer is not DOT

    @property
    def operand_types(self) -> tuple[DType, ...]:
        """As they are stored, before any scale is applied."""
        scaled = ((each, as_dequantized(each)) for each in (self.left, self.right))
        return tuple((parts.stored if parts else each).dtype for each, parts in scaled)

    def epilogue(self, total: Expr) -> Expr:
        """The body, with another way to find the sum."""
        return term.replace(self.body, self.reduction, total)

    def with_axis(self, old: Axis, *new: Axis) -> Self:
        """The axis must be one of `m`."""
        return replace(super().with_axis(old, *new), m=spliced(self.m, old, new))

    def __str__(self) -> str:
        axes = f"batch {list(self.batch)}, m {list(self.m)}, n {self.n}, k {list(self.k)}"
        return f"{super().__str__()}\n    {' x '.join(map(str, self.operand_types))} over {axes}"


def as_contraction(formula: Formula | None) -> Contraction | None:
    """The formula with its axes named, if its only reduction is a contraction."""
    if formula is None or len(formula.reductions) != 1:
        return None
    (reduction,), axes = formula.reductions, formula.axes
    if reduction.reducer not in CONTRACTIONS or reduction.dtype == BOOL:
        return None
    left, right = reduction.operands
    keys = [] if reduction.reducer is DOT else [find(Reduce, left)[0].operands[1]]
    m = tuple(axis for axis in axes if all(axis not in each.free for each in (right, *keys)))
    n = next((axis for axis in reversed(axes) if axis in right.free - left.free), None)
    batch = tuple(axis for axis in axes if axis not in m and axis is not n)
    return Contraction(axes, formula.index, formula.body, batch, m, n)
