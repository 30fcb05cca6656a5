"""The kernel of Winograd's convolution.

A task transforms a block of input patches into scratch. For each panel of filters it multiplies
at every point, and transforms the products back, so nothing transformed leaves the core's cache.

The transforms mix a whole patch, so each output carries the rounding of its neighbours' inputs.
Where the outputs at a position are too faint to bear that, they are summed again directly.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import add, or_
from typing import NamedTuple

import numpy as np

from rushlight.compiler.algorithms.winograd.transforms import Matrix, Transform
from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.emit.kernels.blocks import Blocks
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import ContractionKernel
from rushlight.compiler.emit.kernels.lanes import lanes_in, widths
from rushlight.compiler.emit.kernels.tile import Point, Sums, column_vectors, multiply, spill
from rushlight.compiler.emit.language.memory import Pointer, Variable, stack_array
from rushlight.compiler.emit.language.values import Value, multiply_add, where
from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    clamp,
    flatten,
    minimum,
    prod,
    unflatten,
    upper,
)
from rushlight.compiler.graph.primitives.maths import at_least, sqrt
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.algorithm import Tiling
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.nest import Nest, Read
from rushlight.compiler.target import Target

_FAINTEST = 1 / 64
"""Of the patch's weighted norm. In trained networks, outputs are about a quarter of it."""


def _combination(factors: Sequence[float], values: np.ndarray) -> Value:
    terms = sorted(
        (each for each in zip(factors, values, strict=True) if each[0]), key=lambda t: t[0] != 1
    )
    (factor, total), *others = terms
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = multiply_add(value, factor, total)
    return total


def _applied(matrices: Sequence[Matrix], values: Sequence[Value]) -> list[Value]:
    """Each matrix along its own dimension of a row-major patch."""
    patch = np.array(values, object).reshape([len(matrix[0]) for matrix in matrices])
    for matrix in matrices:  # each turn moves the dimension that it has done to the end
        lines = patch.reshape(len(patch), -1).T
        done = [[_combination(row, line) for row in matrix] for line in lines]
        patch = np.array(done, object).reshape(*patch.shape[1:], len(matrix))
    return list(patch.flat)


def _energy(patch: Sequence[Value], count: int) -> Value:
    """The sum of squares, in so many chains of additions."""
    chains = [value * value for value in patch[:count]]
    for number, value in enumerate(patch[count:]):
        chains[number % count] = multiply_add(value, value, chains[number % count])
    return reduce(add, chains)


class Transformed(NamedTuple):
    """A dimension of a convolution, computed by Winograd's method."""

    row: Axis
    stride: int
    transform: Transform


@dataclass(frozen=True)
class WinogradTiling(Tiling):
    windows: tuple[Transformed, ...]
    """One for each axis of taps."""
    has_own_blocks = True

    def kernels(self, nest: Nest, target: Target) -> list[Kernel]:
        return [Winograd(nest, target, self)]


class WinogradOperands(NamedTuple):
    source: Expr
    weights: Expr
    transformed: Expr
    """The weights by panel, point and channel, read at the first point."""
    gains: Expr
    """For each panel and channel, the greatest sum of squares that a filter's taps have."""


class Winograd(ContractionKernel):
    def __init__(self, nest: Nest, target: Target, tiling: WinogradTiling) -> None:
        super().__init__(nest, target)
        self._tiling, self._operands = tiling, WinogradOperands(*self._node.reduction.operands)
        self._rows, self._channel, column = self._node.m, self._node.k[-1], self._column
        self._line = self._machine.line_bytes // 4  # in floats
        self._windows = {each.row: each for each in tiling.windows}
        self._transforms = [each.transform for each in self._tiling.windows]
        self._steps = {row: each.transform.outputs for row, each in self._windows.items()}
        self._grid = [ceil_divide(row.extent, self._steps.get(row, 1)) for row in self._rows]
        self._points = math.prod(each.points for each in self._transforms)
        self._width = self._tiling.vectors * self._lanes

        rows, channels = self._tiling.rows, upper(self._channel.extent)
        fitting = self._machine.cache_bytes // 2 // (4 * self._points * channels)
        most = max(upper(clamp(fitting, *self._machine.patches)) // rows, 1)
        outer, patches = [axis.extent for axis in self._batch], prod(self._grid)
        panels = ceil_divide(column.extent, self._width)
        self._blocks = Blocks(outer, ceil_divide(patches, rows), most, panels, target)
        self.tasks = self._blocks.tasks
        # An extra line between points keeps them from sharing a set of the cache.
        self._input_stride = self._blocks.most * rows * channels + self._line
        self._product_stride = self._blocks.most * rows * self._width + self._line
        # After the points of the inputs come their energies, as if they were one more.
        self._energies = self._points * self._input_stride
        self._products = self._energies + self._input_stride
        self.scratch_bytes = 4 * (self._products + self._points * self._product_stride)
        self.multiply_adds = prod(outer) * patches * self._points * channels * column.extent
        self.name = f"winograd_{'x'.join(str(each.outputs) for each in self._transforms)}"

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        batch, rows = dict(zip(self._batch, task, strict=False)), self._tiling.rows
        first_tile, tiles = self._blocks.rows(code, task)
        inputs = scratch.cast(FLOAT32)
        energies, products = inputs + self._energies, inputs + self._products
        room, patches = self._blocks.most * rows, prod(self._grid)
        with code.loop(room, 0, tiles * rows) as number:
            corner = self._corner(minimum(first_tile * rows + number, patches - 1))
            self._enter(code, batch | corner, code.address(inputs, number * self._channel.extent))
        with self._blocks.columns(code, task) as panel:
            self._multiply(code, batch, panel, tiles, inputs, products)
            count = minimum(tiles * rows, patches - first_tile * rows)
            with code.loop(room, 0, count) as number:
                corner = batch | self._corner(first_tile * rows + number)
                outputs = self._leave(code, code.address(products, number * self._width))
                energy = code.address(energies, number * self._channel.extent)
                self._repair(code, corner, panel, outputs, self._norm(code, batch, panel, energy))
                self._finish(code, corner, panel, outputs)

    def _corner(self, patch: Index) -> Point:
        """The first output of a patch."""
        places = zip(self._rows, unflatten(patch, self._grid), strict=True)
        return {row: place * self._steps.get(row, 1) for row, place in places}

    def _enter(self, code: Evaluator, corner: Point, to: Pointer) -> None:
        places = []
        for (row, window), tap in zip(self._windows.items(), self._node.k, strict=False):
            # An overhanging patch repeats its last input, which only outputs past the end need.
            first = corner[row] * window.stride
            last = (row.extent - 1) * window.stride + tap.extent - 1
            count = window.transform.inputs
            places.append([{row: 0, tap: minimum(first + n, last)} for n in range(count)])
        for channel in code.sweep(self._channel.extent, self._lanes):
            patch = []
            for parts in itertools.product(*places):
                point = reduce(or_, parts, corner | {self._channel: channel})
                value = code.value(substitute(self._node.left, point))
                patch.append(value.broadcast(lanes_in(channel)))
            entered = _applied([each.entering for each in self._transforms], patch)
            entered.append(_energy(patch, self._machine.latency))
            spill([[value] for value in entered], code.address(to, channel), self._input_stride)

    def _multiply(
        self,
        code: Evaluator,
        batch: Point,
        panel: Index,
        tiles: Index,
        inputs: Pointer,
        products: Pointer,
    ) -> None:
        rows, width, lanes = self._tiling.rows, self._width, self._lanes
        channels, zero = upper(self._channel.extent), code.function.constant(0, FLOAT32, lanes)
        first = substitute(
            self._operands.transformed, batch | {self._column: panel * width, self._channel: 0}
        )
        assert isinstance(first, Read)
        with code.loop(self._points) as point, code.loop(self._blocks.most, 0, tiles) as tile:
            weights = code.address(code.pointer(first), point * channels * width)
            patches = code.address(inputs, point * self._input_stride + tile * rows * channels)
            # Between them, the tiles ask for the next point's weights.
            stride = -(-width // self._blocks.most)
            following = code.address(weights, channels * width + tile * channels * stride)
            sums = Sums([[zero] * self._tiling.vectors] * rows)
            with code.loop(channels) as step:
                left, right = code.address(patches, step), code.address(weights, step * width)
                for line in range(0, stride, self._line):
                    code.address(following, step * stride + line).prefetch(near=False)
                lefts = [partial(left.__getitem__, row * channels) for row in range(rows)]
                sums.add(lefts, [(right + n).load(lanes) for n in range(0, width, lanes)])
            to = code.address(products, point * self._product_stride + tile * rows * width)
            spill(sums.tile(), to, width)

    def _leave(self, code: Evaluator, products: Pointer) -> Pointer:
        """A patch's outputs for one panel, position by position."""
        lanes, width = self._lanes, self._width
        outputs = stack_array(code.function, FLOAT32, math.prod(self._steps.values()) * width)
        with code.loop(self._tiling.vectors) as vector:
            start = code.address(products, vector * lanes)
            patch = [(start + n * self._product_stride).load(lanes) for n in range(self._points)]
            left = _applied([each.leaving for each in self._transforms], patch)
            spill([[value] for value in left], code.address(outputs, vector * lanes), width)
        return outputs

    @contextmanager
    def _positions(
        self, code: Evaluator, corner: Point, outputs: Pointer
    ) -> Iterator[tuple[Point, Pointer]]:
        """A loop over the positions of a patch that lie within the result, and their outputs."""
        with ExitStack() as loops:
            within = {
                row: loops.enter_context(
                    code.loop(size, 0, minimum(row.extent - corner[row], size))
                )
                for row, size in self._steps.items()
            }
            point = corner | {row: corner[row] + step for row, step in within.items()}
            place = flatten(list(within.values()), list(self._steps.values()))
            yield point, code.address(outputs, place * self._width)

    def _norm(self, code: Evaluator, batch: Point, panel: Index, energies: Pointer) -> Value:
        """Of a patch, with each channel weighted as by the panel's filter that weighs it most."""
        extent, constant = self._channel.extent, code.function.constant
        totals = {n: Variable(constant(0, FLOAT32, n)) for n in widths(extent, self._lanes)}
        for channel in code.sweep(extent, self._lanes):
            point = batch | {self._column: panel * self._width, self._channel: channel}
            gain = code.value(substitute(self._operands.gains, point))
            total = totals[lanes_in(channel)]
            total.set(multiply_add(gain, code.read(energies, channel), total.get()))
        return sqrt(reduce(add, (total.get().fold(add) for total in totals.values())))

    def _repair(
        self, code: Evaluator, corner: Point, panel: Index, outputs: Pointer, norm: Value
    ) -> None:
        """Sum directly where the outputs are faint, and everywhere if the norm is not finite."""
        lanes, (source, weights, *_) = self._lanes, self._operands
        least = where(norm < math.inf, norm * _FAINTEST, math.nan).broadcast(lanes)
        with self._positions(code, corner, outputs) as (point, sums):
            sizes = (abs((sums + n).load(lanes)) for n in range(0, self._width, lanes))
            with code.function.when(~(reduce(at_least, sizes) >= least).any()):
                columns = column_vectors(panel, self._tiling.vectors, lanes)
                left = substitute(source, point)
                rights = [substitute(weights, point | {self._column: each}) for each in columns]
                tile = multiply(code, self._node.k, [left], rights, lanes, lambda step: None)
                spill(tile, sums, self._width)

    def _finish(self, code: Evaluator, corner: Point, panel: Index, outputs: Pointer) -> None:
        vectors = self._tiling.vectors
        for first, columns in code.panel(self._column.extent, self._lanes, vectors, panel):
            with self._positions(code, corner, outputs) as (point, sums):
                for column in columns():
                    total = code.read(sums, column - first)
                    self._store(code, point | {self._column: column}, total)
