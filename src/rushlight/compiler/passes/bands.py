"""Computes a chain of layers depth first, a band of rows at a time.

The chain's last tensor stays whole. Those before it keep only the rows that one band needs, so
rows at a band's borders are computed twice. It works on tensors that are laid out: a band is a
window that slides over the buffer that the whole would have had, and loads keep their indices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.ir.expression import Load, as_expr
from rushlight.compiler.ir.graph import Assembly, Assign, Buffer, Formula, Jump, Label, Step, Tensor
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    Symbol,
    ceil_divide,
    lower,
    maximum,
    minimum,
    offset_of,
    stride_along,
    upper,
)
from rushlight.compiler.ir.term import Term, rewrite, substitute


class Reach(NamedTuple):
    """Row `r` of a chain's result needs a buffer's rows `step * r + first` to `step * r + last`."""

    step: int
    first: int
    last: int

    def rows(self, height: int) -> int:
        return self.step * (height - 1) + self.last - self.first + 1


class Piece(NamedTuple):
    """The rows of a buffer that one formula writes."""

    axis: Axis | None
    """None for a single row."""
    first: int
    rows: Index


class Chain(NamedTuple):
    """Consecutive steps. Only the last one's buffer may be read by any other step."""

    tensors: tuple[Tensor, ...]
    pieces: dict[Tensor, Piece]
    reaches: dict[Buffer, Reach]
    pitches: dict[Buffer, int]
    """The bytes from one row to the next, in each buffer that is cut into bands."""

    @property
    def rows(self) -> int:
        return upper(self.pieces[self.tensors[-1]].rows)

    def band_bytes(self, buffer: Buffer, height: int) -> int:
        return self.reaches[buffer].rows(height) * self.pitches[buffer]


def buffer_of(tensor: Tensor) -> Buffer:
    assert tensor.place is not None
    return tensor.place.buffer


def _address(tensor: Tensor, indices: Sequence[Index]) -> Index:
    assert tensor.place is not None
    return (tensor.place.offset + offset_of(indices, tensor.place.strides)) * tensor.dtype.itemsize


def _rows(address: Index, axis: Axis | None, pitch: int) -> Reach | None:
    """The rows that an address falls in, at each position along the axis."""
    stride = stride_along(address, axis) if axis else 0
    if not isinstance(stride, int) or stride % pitch or (axis and stride <= 0):
        return None
    rest = address - stride * (axis or 0)
    return Reach(stride // pitch, lower(rest) // pitch, upper(rest) // pitch)


def _can_be_cut(formula: Formula, axis: Axis | None) -> bool:
    """A tile's right operand is packed in panels, which a band would cut across."""
    if not formula.tilings:
        return True
    first, *others = formula.tilings
    if others or first.windows or first.sparse:  # these kernels have blocks of their own
        return False
    return bool(axis) and axis not in _right(formula).free


def _right(formula: Formula) -> Term:
    return next(each for each in formula.reductions if len(each.operands) > 1).operands[1]


def _piece(tensor: Tensor, formula: Formula, pitch: int) -> Piece | None:
    address = _address(tensor, formula.index)
    axis = next((each for each in formula.axes if stride_along(address, each) == pitch), None)
    rows = _rows(address, axis, pitch)
    if rows is None or rows.first != rows.last or not _can_be_cut(formula, axis):
        return None
    return Piece(axis, rows.first, upper(axis.extent) if axis else 1)


def _pitch(writers: Sequence[Tensor]) -> int:
    """The longest stride with which any of them writes."""
    formulas = ((tensor, tensor.formula) for tensor in writers if tensor.formula)
    strides = (stride_along(_address(t, f.index), axis) for t, f in formulas for axis in f.axes)
    return max((stride for stride in strides if isinstance(stride, int)), default=0)


def _is_plain(step: Step) -> bool:
    if not isinstance(step, Tensor) or not isinstance(step.definition, Formula | Assembly):
        return False
    assert step.place is not None
    return all(isinstance(n, int) for n in (*step.shape, *step.place.strides, step.place.offset))


def chain_of(steps: Sequence[Step]) -> Chain | None:
    """The steps as a chain along the last one's outermost axis, if their rows line up."""
    tensors = tuple(step for step in steps if isinstance(step, Tensor) and _is_plain(step))
    if len(tensors) < len(steps) or not (ending := tensors[-1].formula) or not ending.axes:
        return None
    *earlier, result = tensors
    inner = dict.fromkeys(map(buffer_of, earlier))
    pitches = {b: _pitch([each for each in earlier if buffer_of(each) is b]) for b in inner}
    if buffer_of(result) in inner or not all(b.slot == Slot.ARENA and pitches[b] for b in inner):
        return None
    if not _can_be_cut(ending, ending.axes[0]):
        return None
    pieces = {result: Piece(ending.axes[0], 0, upper(ending.axes[0].extent))}
    reaches = {buffer_of(result): Reach(1, 0, 0)}
    for tensor in reversed(tensors):
        formula, buffer = tensor.formula, buffer_of(tensor)
        if formula is None:
            continue
        piece = pieces.get(tensor) or _piece(tensor, formula, pitches[buffer])
        if piece is None or buffer not in reaches:
            return None
        pieces[tensor], own = piece, reaches[buffer]
        for load in formula.loads:
            if (source := buffer_of(load.tensor)) not in inner:
                continue
            rows = _rows(_address(load.tensor, load.indices), piece.axis, pitches[source])
            # A later writer's rows are settled, so it is too late to ask more of its buffer.
            is_settled = any(buffer_of(each) is source for each in pieces)
            if rows is None or rows.step == 0 or is_settled:
                return None
            step = own.step * rows.step
            first = (own.first - piece.first) * rows.step + rows.first
            last = (own.last - piece.first) * rows.step + rows.last
            known = reaches.get(source, Reach(step, first, last))
            if known.step != step:
                return None
            reaches[source] = Reach(step, min(first, known.first), max(last, known.last))
    return Chain(tensors, pieces, reaches, pitches)


def one_band(chain: Chain, height: int, band: Index, follows: Index = 0) -> list[Tensor]:
    """New tensors, which write `height` rows of the chain's result in its place.

    Where `follows` is 1, the borders are there already, moved up from the band before.
    """
    made: dict[Tensor, Tensor] = {}

    @cache
    def window(buffer: Buffer) -> Buffer:
        return Buffer(Slot.ARENA, chain.band_bytes(buffer, height))

    def redirect(part: Any) -> Load | None:
        is_inner = isinstance(part, Load) and part.tensor in made
        return Load(part.dtype, made[part.tensor], *part.indices) if is_inner else None

    for tensor in chain.tensors:
        buffer, place, definition = buffer_of(tensor), tensor.place, tensor.definition
        reach = chain.reaches[buffer]
        top = band * height * reach.step + reach.first
        if place and buffer in chain.pitches:
            offset = place.offset - top * (chain.pitches[buffer] // tensor.dtype.itemsize)
            place = place._replace(buffer=window(buffer), offset=offset)
        if isinstance(definition, Formula):
            kept = follows * max(reach.rows(height) - reach.step * height, 0)
            part = cut(definition, chain.pieces[tensor], top + kept, reach.rows(height) - kept)
            definition = part.map(partial(rewrite, rule=redirect))
        else:
            assert isinstance(definition, Assembly)
            definition = replace(definition, operands=tuple(made[t] for t in definition.operands))
        made[tensor] = replace(tensor, definition=definition, place=place)
    return list(made.values())


def cut(formula: Formula, piece: Piece, top: Index, rows: Index) -> Formula:
    """The formula over the part of its piece that lies within `rows` rows from `top`."""
    start = maximum(top - piece.first, 0)
    count = maximum(minimum(top + rows - piece.first, piece.rows) - start, 0)
    within = Axis("row", count)
    if piece.axis is None:
        return replace(formula, axes=(within, *formula.axes))
    axes = tuple(within if axis is piece.axis else axis for axis in formula.axes)
    return replace(formula.map(partial(substitute, values={piece.axis: start + within})), axes=axes)


def in_bands(chain: Chain, height: int, slot: int) -> list[Step]:
    """A loop to stand in the chain's place. It counts in that slot of the context."""
    last = upper(ceil_divide(chain.rows, height)) - 1
    band, counter, again = Symbol(slot, 0, last), Symbol(slot, -1, last), Label()
    return [
        Assign(as_expr(-1), counter),
        again,
        Assign(as_expr(counter + 1), band),
        *one_band(chain, height, band),
        Jump(as_expr(band) >= last, again),
    ]
