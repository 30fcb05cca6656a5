"""Computes a chain of layers depth first, a row tile at a time.

The chain's last tensor stays whole. Those before it keep only the rows that one row tile needs, so
rows at its borders are computed twice. It works on tensors that are laid out: a row tile is a
window that slides over the buffer that the whole would have had, and loads keep their indices.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from rushlight.compiler.artifact import Slot
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import (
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
from rushlight.compiler.graph.method import (
    Assembly,
    Assign,
    Buffer,
    Formula,
    Jump,
    Label,
    Step,
    Tensor,
    buffer_of,
    redirected,
)
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.algorithm import Tiled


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
    """The bytes from one row to the next, in each buffer that is cut into row tiles."""

    @property
    def rows(self) -> int:
        return upper(self.pieces[self.tensors[-1]].rows)

    def tile_bytes(self, buffer: Buffer, height: int) -> int:
        return self.reaches[buffer].rows(height) * self.pitches[buffer]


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
    """A right operand is packed in panels, so a contraction may be cut only along `m`."""
    return not isinstance(formula, Tiled) or (
        axis in formula.m and not formula.tiling.has_own_blocks
    )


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


def one_row_tile(chain: Chain, height: int, row_tile: Index, follows: Index = 0) -> list[Tensor]:
    """New tensors, which write `height` rows of the chain's result in its place.

    Where `follows` is 1, the borders are there already, moved up from the row tile before.
    """
    made: dict[Tensor, Tensor] = {}

    @cache
    def window(buffer: Buffer) -> Buffer:
        return Buffer(Slot.ARENA, chain.tile_bytes(buffer, height))

    for tensor in chain.tensors:
        buffer, place, definition = buffer_of(tensor), tensor.place, tensor.definition
        reach = chain.reaches[buffer]
        top = row_tile * height * reach.step + reach.first
        if place and buffer in chain.pitches:
            offset = place.offset - top * (chain.pitches[buffer] // tensor.dtype.itemsize)
            place = place._replace(buffer=window(buffer), offset=offset)
        if isinstance(definition, Formula):
            kept = follows * max(reach.rows(height) - reach.step * height, 0)
            part = cut(definition, chain.pieces[tensor], top + kept, reach.rows(height) - kept)
            definition = part.map(partial(redirected, replacements=made))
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
    moved = formula.map(partial(substitute, values={piece.axis: start + within}))
    return moved.with_axis(piece.axis, within)


def in_row_tiles(chain: Chain, height: int, slot: int) -> list[Step]:
    """A loop to stand in the chain's place. It counts in that slot of the context."""
    last = upper(ceil_divide(chain.rows, height)) - 1
    row_tile, counter, again = Symbol(slot, 0, last), Symbol(slot, -1, last), Label()
    return [
        Assign(as_expr(-1), counter),
        again,
        Assign(as_expr(counter + 1), row_tile),
        *one_row_tile(chain, height, row_tile),
        Jump(as_expr(row_tile) >= last, again),
    ]
