"""Operators that move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from rushlight.backends.partitioning import need
from rushlight.backends.tflite.builder import Builder
from rushlight.backends.tflite.graph import constant, integers
from rushlight.backends.tflite.operand import Operand, Reshaped
from rushlight.backends.tflite.rules.table import aten, rule
from rushlight.exir.traits import FREE_IN_TFLITE


@rule(*FREE_IN_TFLITE - {aten.permute_copy.default}, lazy=True)
def reshape(b: Builder, x: Operand | Reshaped, *_: Any) -> Operand | Reshaped:
    need(math.prod(x.shape) == math.prod(b.shape), "it repeats elements")
    if x.shape == b.shape:
        return x
    source = x.source if isinstance(x, Reshaped) else x
    return source.viewed(b.shape) or Reshaped(source, b.shape)


@rule(aten.permute_copy.default)
def permute(b: Builder, x: Operand, dims: list[int]) -> Operand:
    return x.permuted(dims)


def sliced(b: Builder, x: Operand, parts: dict[int, range]) -> Operand:
    """`x` at the given positions along some axes."""
    ranges = [parts.get(dim, range(x.shape[dim])) for dim in x.order]
    sizes, starts = tuple(map(len, ranges)), integers(*(each.start for each in ranges))
    if sizes == x.sizes():
        return x
    if all(each.step == 1 for each in ranges):
        code, bounds = "SLICE", [starts, integers(*sizes)]
    else:
        ends, steps = zip(*((each[-1] + 1, each.step) for each in ranges), strict=True)
        code, bounds = "STRIDED_SLICE", [starts, integers(*ends), integers(*steps)]
    return Operand.of(b.add(code, [b.tensor(x), *bounds], sizes, x.quantization), x.order)


@rule(aten.slice_copy.Tensor)
def slice_(b: Builder, x: Operand, dim: int, start: Any, end: Any, step: int) -> Operand:
    return sliced(b, x, {dim % x.rank: range(x.shape[dim])[start:end:step]})


@rule(aten.select_copy.int)
def select(b: Builder, x: Operand, dim: int, index: int) -> Operand:
    start = index % x.shape[dim]
    return b.view(sliced(b, x, {dim % x.rank: range(start, start + 1)}), b.shape)


@rule(aten.split_with_sizes_copy.default)
def split(b: Builder, x: Operand, sizes: list[int], dim: int) -> list[Operand]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(b, x, {dim % x.rank: range(*pair)}) for pair in ends]


def padded(b: Builder, x: Operand, margins: Sequence[tuple[int, int]], value: float = 0) -> Operand:
    """`x` with elements added before and after each axis."""
    if not any(map(any, margins)):
        return x
    inputs = [b.tensor(x), integers(*(margins[dim] for dim in x.order))]
    filling = x.quantization.stored(value) if x.quantization else value
    if filling != (x.quantization.zero if x.quantization else 0):
        inputs.append(constant([filling], x.tensor.dtype, x.quantization))
    sizes = [x.shape[dim] + sum(margins[dim]) for dim in x.order]
    code = "PAD" if len(inputs) == 2 else "PADV2"
    return Operand.of(b.add(code, inputs, sizes, x.quantization), x.order)


@rule(aten.constant_pad_nd.default)
def pad(b: Builder, x: Operand, amounts: list[int], value: float) -> Operand:
    need(b.rounded or value == 0, "its result is not quantized to int8")
    amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    margins = list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    kept = [range(max(-s, 0), n + min(e, 0)) for n, (s, e) in zip(x.shape, margins, strict=True)]
    need(all(kept), "it keeps none of its input")
    x = sliced(b, b.converted(x, b.wanted), dict(enumerate(kept)))
    return padded(b, x, [(max(start, 0), max(end, 0)) for start, end in margins], value)


@rule(aten.cat.default)
def cat(b: Builder, parts: list[Operand], dim: int) -> Operand:
    order = leading(parts).order
    inputs = [b.tensor(b.converted(part, b.wanted), order) for part in parts]
    if len(inputs) == 1:
        return Operand.of(inputs[0], order)
    return b.result("CONCATENATION", inputs, order, axis=order.index(dim % len(order)))


def leading(operands: Sequence[Operand]) -> Operand:
    """The operand whose order of axes leaves the fewest elements of the others to move."""
    moving = [x for x in operands if not x.is_constant]
    return min(
        moving,
        key=lambda x: (
            sum(math.prod(other.shape) for other in moving if not other.is_in(x.order)),
            -math.prod(x.shape),
        ),
    )
