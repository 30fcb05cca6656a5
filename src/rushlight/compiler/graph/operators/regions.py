"""torchvision's pooling of regions of interest.

A region is cut into a grid of bins. How many pixels a bin covers depends on data, so a routine
pools them, with a group of channels side by side. In the position-sensitive (`ps_`) forms, each
bin of the grid has channels of its own.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from rushlight.compiler.dtypes import BOOL, FLOAT32, INT32, INT64, DType, is_float, working_type
from rushlight.compiler.graph import expression, primitives
from rushlight.compiler.graph.expression import LEAST, Expr, as_expr, reduce
from rushlight.compiler.graph.index import Index, clamp, flatten, minimum, prod, upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import require, require_at_most, require_equal
from rushlight.compiler.graph.operators.reductions import by_rows
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.vector_loops import by_vectors
from rushlight.compiler.graph.operators.views import converted, expand, permute, reshape
from rushlight.compiler.graph.primitives import where
from rushlight.compiler.graph.primitives.language import Pointer, Value, variable
from rushlight.compiler.graph.primitives.maths import at_least, at_most

# A bin's record: its picture, its region's corners, and its own place in the grid.
_PICTURE, _LEFT, _TOP, _RIGHT, _BOTTOM, _ROW, _COLUMN = range(7)
_FIELDS = _COLUMN + 1
# Threads share the work by groups of this many channels.
_GROUP = 64


class _Form(Enum):
    PLAIN = auto()
    ALIGNED = auto()
    POSITION_SENSITIVE = auto()


class _Span(NamedTuple):
    """A bin along one axis."""

    start: Value
    end: Value
    """The region's ends, in pixels."""
    number: Value
    bins: Value
    pixels: Value


class _Bin(NamedTuple):
    picture: Pointer
    channels: Value
    down: _Span
    across: _Span

    def pixel(self, row: Value, column: Value) -> Pointer:
        return self.picture + (row * self.across.pixels + column) * self.channels


def _whole(position: Value, least: Value | int, greatest: Value) -> Value:
    """The nearest integer within the ends to a whole float. NaN gives the least."""
    integer = at_most(position, 2.0**40).astype(INT64)
    return at_most(at_least(integer, least), greatest)


def _pool_bins(
    result: Pointer,
    records: Pointer,
    pictures: Pointer,
    pool: Callable[..., None],
    form: _Form,
    count: Value,
    batch: Value,
    height: Value,
    width: Value,
    channels: Value,
    rows: Value,
    columns: Value,
    *options: Value,
) -> None:
    rows, columns = rows.astype(records.dtype), columns.astype(records.dtype)
    with result.function.loop(0, count) as number:
        record = records + number * _FIELDS
        # Constant regions are pooled at load, before the check on their pictures has run.
        picture = pictures + _whole(record[_PICTURE], 0, batch - 1) * height * width * channels
        down = _Span(record[_TOP], record[_BOTTOM], record[_ROW], rows, height)
        across = _Span(record[_LEFT], record[_RIGHT], record[_COLUMN], columns, width)
        pool(result + number * channels, _Bin(picture, channels, down, across), form, *options)


def _require_regions(x: Tensor, regions: Tensor, grid: tuple[Index, Index]) -> None:
    require(x.rank == 4 and regions.rank == 2, "it takes pictures and a matrix of regions")
    require(is_float(x.dtype) and x.dtype == regions.dtype, "it takes floats of one type")
    require_equal(regions.shape[1], 5, "a region's numbers and 5")
    for size in (*grid, *x.shape[2:]):
        require_at_most(1, size, "a picture or a grid needs {} row and column, but has {}")
    require_at_most(minimum(regions.shape[0], 1), x.shape[0], "regions need {} picture, not {}")

    def names_a_picture(n: Index) -> Expr:
        return (regions[n, _PICTURE] > -1) & (regions[n, _PICTURE] < x.shape[0])

    named = compute((), BOOL, lambda: reduce(LEAST, regions.shape[:1], names_a_picture))
    require(named[()], "a region's first number must name one of the {} pictures", x.shape[0])


def _records(regions: Tensor, scale: float, grid: tuple[Index, Index]) -> Tensor:
    dtype = working_type(regions.dtype)

    def field(n: Index, row: Index, column: Index, k: Index) -> Expr:
        number, which = regions[n, clamp(k, _PICTURE, _BOTTOM)], as_expr(k)
        given = expression.where(which.eq(_PICTURE), number, number * scale)
        place = expression.where(which.eq(_ROW), as_expr(row, dtype), column)
        return expression.where(which < _ROW, given, place)

    return compute((regions.shape[0], *grid, _FIELDS), dtype, field)


def _pooled(
    pool: Callable[..., None],
    form: _Form,
    x: Tensor,
    regions: Tensor,
    scale: float,
    grid: tuple[Index, Index],
    samples: int | None = None,
    dtype: DType | None = None,
) -> Tensor:
    _require_regions(x, regions, grid)
    (batch, depth, height, width), count = x.shape, regions.shape[0]
    # A row of the routine has one group of channels, and all the bins that read it.
    apart = prod(grid) if form is _Form.POSITION_SENSITIVE else 1
    together = 1 if form is _Form.POSITION_SENSITIVE else prod(grid)
    channels, bins = depth // apart, count * together
    require_equal(channels * apart, depth, "whole grids of channels and their count")
    groups, group = (channels // _GROUP, _GROUP) if channels % _GROUP == 0 else (1, channels)

    pictures = reshape(x, (batch, groups, group, apart, height * width))
    pictures = converted(permute(pictures, (1, 3, 0, 4, 2)), working_type(x.dtype))
    pictures = reshape(pictures, (groups, apart, batch * height * width * group))
    records = reshape(_records(regions, scale, grid), (count, apart, together * _FIELDS))
    records = reshape(permute(records, (1, 0, 2)), (1, apart, bins * _FIELDS))
    records = expand(records, (groups, apart, bins * _FIELDS))

    options = () if samples is None else (samples,)
    arguments = records, pictures, pool, form, bins, batch, height, width, group, *grid, *options
    covered = max(upper(height // grid[0] + 3) * upper(width // grid[1] + 3), (samples or 0) ** 2)
    stored = dtype or pictures.dtype
    pooled = by_rows(_pool_bins, bins * group, stored, *arguments, sweeps=4 * covered)
    pooled = permute(reshape(pooled, (groups, apart, count, together, group)), (2, 0, 4, 1, 3))
    return converted(reshape(pooled, (count, channels, *grid)), dtype or x.dtype)


def _channels_read(pooled: Tensor) -> Tensor:
    """The input's channel behind each element of a position-sensitive result."""
    return compute(pooled.shape, INT32, lambda n, *i: flatten(i, pooled.shape[1:]))


class _Samples:
    """Evenly spaced points along one axis of a bin."""

    def __init__(self, span: _Span, form: _Form, wanted: Value) -> None:
        shift = 0.0 if form is _Form.PLAIN else 0.5
        start = span.start - shift
        length = (span.end - shift) - start
        self._length = (at_least(length, 1) if form is _Form.PLAIN else length) / span.bins
        self._start, self._pixels = start + span.number * self._length, span.pixels
        self.count = where(wanted > 0, wanted.astype(start.dtype), primitives.ceil(self._length))

        # However vast a region is, only the points near the picture take time.
        def number_at(position: Value | int) -> Value:
            return primitives.floor((position - self._start) * self.count / self._length)

        count = _whole(self.count, 0, wanted.function.constant(1 << 40))
        first = _whole(number_at(-2), 0, count)
        reach = at_most(count, first + 2 * span.pixels + 10)
        last = _whole(number_at(span.pixels.astype(start.dtype)) + 2, first, reach)
        self.numbers = where(wanted > 0, 0, first), where(wanted > 0, wanted, last)

    def taps(self, number: Value) -> tuple[Value, list[tuple[Value, Value]]]:
        """Whether a point counts, and the two pixels around it with their weights."""
        dtype, last = self.count.dtype, self._pixels - 1
        position = self._start + (number.astype(dtype) + 0.5) * self._length / self.count
        outside = (position < -1) | (position > self._pixels.astype(dtype))
        position = at_most(at_least(position, 0), last.astype(dtype))
        low = _whole(position, 0, last)
        share = position - low.astype(dtype)
        return ~outside, [(low, 1 - share), (at_most(low + 1, last), share)]


def _mean_of_samples(result: Pointer, bin: _Bin, form: _Form, wanted: Value) -> None:
    code = result.function
    down, across = _Samples(bin.down, form, wanted), _Samples(bin.across, form, wanted)

    def update(change: Callable[[Value, int], Value]) -> None:
        def store(channel: Value, lanes: int) -> None:
            result[channel] = change(channel, lanes)

        by_vectors(code.constant(0), bin.channels, result.dtype, store)

    update(lambda channel, lanes: code.constant(0, result.dtype, lanes))
    with code.loop(*down.numbers) as i, code.loop(*across.numbers) as j:
        (row_counts, rows), (column_counts, columns) = down.taps(i), across.taps(j)
        corners = [(bin.pixel(y, x), p * q) for y, p in rows for x, q in columns]

        def with_sample(channel: Value, lanes: int) -> Value:
            first, *others = ((pixel + channel).load(lanes) * weight for pixel, weight in corners)
            return (result + channel).load(lanes) + sum(others, first)

        with code.when(row_counts & column_counts):
            update(with_sample)
    count = down.count * across.count
    count = count if form is _Form.POSITION_SENSITIVE else at_least(count, 1)
    update(lambda channel, lanes: (result + channel).load(lanes) / count)


@operator("torchvision::roi_align")
def roi_align(
    x: Tensor, regions: Tensor, scale: float, rows: Index, columns: Index, ratio: int, aligned: bool
) -> Tensor:
    form = _Form.ALIGNED if aligned else _Form.PLAIN
    return _pooled(_mean_of_samples, form, x, regions, scale, (rows, columns), ratio)


@operator("torchvision::ps_roi_align")
def ps_roi_align(
    x: Tensor, regions: Tensor, scale: float, rows: Index, columns: Index, ratio: int
) -> list[Tensor]:
    form, grid = _Form.POSITION_SENSITIVE, (rows, columns)
    pooled = _pooled(_mean_of_samples, form, x, regions, scale, grid, ratio)
    return [pooled, _channels_read(pooled)]


def _rounded(position: Value) -> Value:
    """Ties go away from zero."""
    whole = primitives.floor(abs(position))
    whole = where(abs(position) - whole >= 0.5, whole + 1, whole)
    return where(position < 0, -whole, whole)


def _covered(span: _Span, form: _Form) -> tuple[Value, Value]:
    """The first pixel of a bin, and the one after its last."""
    # The position-sensitive form leaves out the last pixel of the region and of the picture.
    last = int(form is not _Form.POSITION_SENSITIVE)
    start = _rounded(span.start)
    length = at_least(_rounded(span.end) - start + last, 1) / span.bins
    first = primitives.floor(span.number * length) + start
    end = primitives.ceil((span.number + 1) * length) + start
    return _whole(first, 0, span.pixels - 1 + last), _whole(end, 0, span.pixels - 1 + last)


def _area(down: tuple[Value, Value], across: tuple[Value, Value]) -> Value:
    return at_least(down[1] - down[0], 0) * at_least(across[1] - across[0], 0)


def _greatest_pixel(result: Pointer, bin: _Bin, form: _Form) -> None:
    """Its value, or for a result of integers its place in the picture."""
    code, dtype = result.function, bin.picture.dtype
    down, across = _covered(bin.down, form), _covered(bin.across, form)
    least = where(_area(down, across) > 0, code.constant(float(np.finfo(FLOAT32).min), dtype), 0)

    def pool(channel: Value, lanes: int) -> None:
        best, place = variable(least.broadcast(lanes)), variable(code.constant(-1, INT32, lanes))
        with code.loop(*down) as row, code.loop(*across) as column:
            value = (bin.pixel(row, column) + channel).load(lanes)
            better = value > best.get()
            best.set(where(better, value, best.get()))
            place.set(where(better, (row * bin.across.pixels + column).astype(INT32), place.get()))
        result[channel] = (place if result.dtype == INT32 else best).get()

    by_vectors(code.constant(0), bin.channels, dtype, pool)


def _mean_of_pixels(result: Pointer, bin: _Bin, form: _Form) -> None:
    code, dtype = result.function, result.dtype
    down, across = _covered(bin.down, form), _covered(bin.across, form)
    area = at_least(_area(down, across), 1).astype(dtype)

    def pool(channel: Value, lanes: int) -> None:
        total = variable(code.constant(0, dtype, lanes))
        with code.loop(*down) as row, code.loop(*across) as column:
            total.set(total.get() + (bin.pixel(row, column) + channel).load(lanes))
        result[channel] = total.get() / area

    by_vectors(code.constant(0), bin.channels, dtype, pool)


@operator("torchvision::roi_pool")
def roi_pool(x: Tensor, regions: Tensor, scale: float, rows: Index, columns: Index) -> list[Tensor]:
    given = _greatest_pixel, _Form.PLAIN, x, regions, scale, (rows, columns)
    return [_pooled(*given), _pooled(*given, dtype=INT32)]


@operator("torchvision::ps_roi_pool")
def ps_roi_pool(
    x: Tensor, regions: Tensor, scale: float, rows: Index, columns: Index
) -> list[Tensor]:
    pooled = _pooled(_mean_of_pixels, _Form.POSITION_SENSITIVE, x, regions, scale, (rows, columns))
    return [pooled, _channels_read(pooled)]
