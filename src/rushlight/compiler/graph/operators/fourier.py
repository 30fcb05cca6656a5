"""Fourier transforms, as small matrix products with constant twiddles between them.

Within this file a *signal* is a real tensor `[..., part, position]`. It has a real and an
imaginary part, or only the first.
"""

import math
import operator as python
from collections.abc import Sequence
from functools import reduce as fold

from rushlight.compiler.dtypes import FLOAT32, FLOAT64, DType, is_complex, real_type
from rushlight.compiler.graph.expression import DOT, Expr, as_expr, reduce, where
from rushlight.compiler.graph.index import Index, ceil_divide, prod, upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.complex_numbers import as_pairs, from_pairs
from rushlight.compiler.graph.operators.conditions import dimension, require, require_at_most
from rushlight.compiler.graph.operators.elementwise import Scalar, elementwise
from rushlight.compiler.graph.operators.joining import padded
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.views import moved, narrow, select, unsqueeze
from rushlight.compiler.graph.primitives import maths

_LARGEST_RADIX = 45
"""Beyond this, a stage costs more than two smaller ones."""
_FORWARD, _BACKWARD = -1, 1


def _radices(length: int) -> list[int] | None:
    """A few factors of about equal size, or None if a prime factor is too large."""
    primes = []
    for factor in range(2, _LARGEST_RADIX + 1):
        while length % factor == 0:
            primes.append(factor)
            length //= factor
    if length > 1:
        return None
    radices = [1]
    while True:
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if max(radices) <= _LARGEST_RADIX:
            return sorted(radices, reverse=True)
        radices = [1] * (len(radices) + 1)


def _root(steps: Index | Expr, length: Index, quarters: Index) -> Expr:
    """The real part of `exp(2 pi i steps / length)`, turned back by a number of right angles.

    One right angle gives its imaginary part. The zeros are exact.
    """
    turn = as_expr(4 * length)
    within = (as_expr(steps) * 4 - quarters * length) % turn
    angle = as_expr(within, FLOAT64) / as_expr(turn, FLOAT64) * (2 * math.pi)
    upright = abs(within).eq(length) | abs(within).eq(3 * length)
    return where(upright, 0.0, maths.cos(angle))


def _times(signal: Tensor, factors: Tensor, parts: int = 2) -> Tensor:
    """The complex product. `factors` broadcasts over the leading axes."""

    def element(*i: Index) -> Expr:
        *rows, part, position = i
        last = rows[len(rows) + 2 - factors.rank :]
        if signal.shape[-2] == 1:
            return signal[*rows, 0, position] * factors[*last, part, position]
        straight = signal[*rows, part, position] * factors[*last, 0, position]
        crossed = signal[*rows, 1 - part, position] * factors[*last, 1, position]
        return straight + crossed * (2 * part - 1)

    return compute((*signal.shape[:-2], parts, signal.shape[-1]), signal.dtype, element)


def _short(signal: Tensor, sign: int, count: int, parts: int) -> Tensor:
    """The transform as one matrix product, whose columns are the result's parts side by side."""
    *rows, given, length = signal.shape
    matrix = compute(
        (given, length, parts * count),
        signal.dtype,
        lambda part, t, column: _root(sign * t * (column % count), length, column // count - part),
    )
    sums = compute(
        (*rows, parts * count),
        signal.dtype,
        lambda *i: reduce(
            DOT, (given, length), lambda p, t: (signal[*i[:-1], p, t], matrix[p, t, i[-1]])
        ),
    )
    return compute(
        (*rows, parts, count), signal.dtype, lambda *i: sums[*i[:-2], i[-2] * count + i[-1]]
    )


def _staged(signal: Tensor, radices: Sequence[int], sign: int, count: int, parts: int) -> Tensor:
    """Cooley and Tukey's: transform the columns of the signal as a matrix, and then its rows."""
    radix, *others = radices
    if not others:
        return _short(signal, sign, count, parts)
    (*rows, given, length), width, dtype = signal.shape, math.prod(others), signal.dtype
    columns = compute(
        (*rows, width, given, radix),
        dtype,
        lambda *i: signal[*i[:-3], i[-2], i[-1] * width + i[-3]],
    )
    twiddles = compute(
        (width, 2, radix), dtype, lambda u, part, k: _root(sign * u * k, length, part)
    )
    turned = _times(_short(columns, sign, radix, 2), twiddles)
    across = moved(moved(turned, -1, -3), -2, -1)
    done = _staged(across, others, sign, upper(ceil_divide(count, radix)), parts)
    return compute(
        (*rows, parts, count),
        dtype,
        lambda *i: done[*i[:-2], i[-1] % radix, i[-2], i[-1] // radix],
    )


def _lengthened(signal: Tensor, length: Index) -> Tensor:
    return padded(signal, [(0, 0)] * (signal.rank - 1) + [(0, length - signal.shape[-1])])


def _by_convolution(signal: Tensor, sign: int, count: Index, parts: int) -> Tensor:
    """Bluestein's: as `2jk = j*j + k*k - (k - j)**2`, any transform is a convolution with a chirp.

    The convolution's length is free to be a fixed one with small factors.
    """
    length, dtype = signal.shape[-1], signal.dtype
    needed = upper(length) + upper(count) - 1
    size = min(base << (-(-needed // base) - 1).bit_length() for base in (2, 3, 5, 7))
    radices = _radices(size)
    assert radices is not None

    def chirp(extent: Index) -> Tensor:
        return compute((2, extent), dtype, lambda part, j: _chirp(sign, j, length, part))

    def response(part: Index, j: Index) -> Expr:
        lag = where(as_expr(j) < upper(count), j, as_expr(size - j))
        return _chirp(-sign, lag, length, part) / size

    spectrum, filters = (
        _staged(each, radices, _FORWARD, size, 2)
        for each in (
            _lengthened(_times(signal, chirp(length)), size),
            compute((2, size), dtype, response),
        )
    )
    convolved = _staged(_times(spectrum, filters), radices, _BACKWARD, upper(count), 2)
    return _times(narrow(convolved, -1, 0, count), chirp(count), parts)


def _chirp(sign: int, position: Index | Expr, length: Index, part: Index) -> Expr:
    square = as_expr(position) * position % (2 * length)
    return _root(square * sign, 2 * length, part)


def _transformed(signal: Tensor, sign: int, count: Index | None = None, parts: int = 2) -> Tensor:
    """The first `count` terms of the transform, without scaling."""
    length = signal.shape[-1]
    count = length if count is None else count
    if isinstance(length, int) and (radices := _radices(length)):
        return _staged(signal, radices, sign, upper(count), parts)
    return _by_convolution(signal, sign, count, parts)


def _along(pairs: Tensor, dims: Sequence[int], sign: int) -> Tensor:
    """Transform a tensor whose last axis has the parts."""
    return fold(lambda x, dim: moved(_transformed(moved(x, dim, -1), sign), -1, dim), dims, pairs)


def _checked(x: Tensor, dims: Sequence[int]) -> list[int]:
    require(real_type(x.dtype) in (FLOAT32, FLOAT64), f"it cannot transform {x.dtype}")
    found = [dimension(dim, x.rank) for dim in dims]
    require(len(set(found)) == len(found) <= x.rank, f"{dims} are not distinct dimensions")
    for dim in found:
        require_at_most(1, x.shape[dim], "it needs at least {} point, but has {}")
    return found


def _normalised(x: Tensor, lengths: Sequence[Index], mode: int) -> Tensor:
    require(mode in (0, 1, 2), f"there is no normalisation {mode}")
    if mode == 0:
        return x
    points = as_expr(prod(lengths), FLOAT64)
    scale = 1 / (maths.sqrt(points) if mode == 1 else points)
    return elementwise(python.mul, x, scale)


@operator("_fft_c2c.out")
def complex_to_complex(z: Tensor, dims: Sequence[int], mode: int, forward: bool) -> Tensor:
    dims = _checked(z, dims)
    pairs = _along(as_pairs(z), dims, _FORWARD if forward else _BACKWARD)
    return from_pairs(_normalised(pairs, [z.shape[dim] for dim in dims], mode))


@operator("_fft_r2c.out")
def real_to_complex(x: Tensor, dims: Sequence[int], mode: int, one_sided: bool) -> Tensor:
    require(len(dims) > 0 and not is_complex(x.dtype), "it takes real numbers and some dimensions")
    *others, last = dims = _checked(x, dims)
    length = x.shape[last]
    count = length // 2 + 1 if one_sided else length
    spectrum = _transformed(unsqueeze(moved(x, last, -1), -2), _FORWARD, count)

    def element(*i: Index) -> Expr:
        # The first and the middle term are real. Rounding would give their angle either sign.
        doubled = as_expr(2 * i[-1])
        is_real = as_expr(i[-2]).eq(1) & (doubled.eq(0) | doubled.eq(length))
        return where(is_real, 0.0, spectrum[i])

    pairs = _along(moved(compute(spectrum.shape, x.dtype, element), -1, last), others, _FORWARD)
    return from_pairs(_normalised(pairs, [x.shape[dim] for dim in dims], mode))


@operator("_fft_c2r.out")
def complex_to_real(z: Tensor, dims: Sequence[int], mode: int, length: Index) -> Tensor:
    require(len(dims) > 0, "it takes some dimensions")
    *others, last = _checked(z, dims)
    count = length // 2 + 1
    require_at_most(1, length, "it needs at least {} point, but has {}")
    require_at_most(count, z.shape[last], "it needs {} frequencies, but has {}")
    half = moved(_along(as_pairs(narrow(z, last, 0, count)), others, _BACKWARD), last, -1)

    def element(*i: Index) -> Expr:
        # Each term but the first and the middle one stands for its conjugate too.
        doubled, term = as_expr(2 * i[-1]), half[i]
        alone = where(as_expr(i[-2]).eq(0), term, 0.0)
        return where(doubled.eq(0) | doubled.eq(length), alone, term * 2)

    weighted = _lengthened(compute(half.shape, half.dtype, element), length)
    x = moved(select(_transformed(weighted, _BACKWARD, parts=1), -2, 0), -1, last)
    return _normalised(x, [x.shape[dim] for dim in (*others, last)], mode)


@operator("fft_fftfreq.out")
def frequencies(length: Index, spacing: Scalar, *, out: Declared) -> Tensor:
    def cycles(k: Index) -> Expr:
        return where(as_expr(2 * k) < length, as_expr(k), k - length)

    return _per_unit(compute([length], FLOAT64, cycles), length, spacing, out.dtype)


@operator("fft_rfftfreq.out")
def real_frequencies(length: Index, spacing: Scalar, *, out: Declared) -> Tensor:
    return _per_unit(compute([length // 2 + 1], FLOAT64, lambda k: k), length, spacing, out.dtype)


def _per_unit(cycles: Tensor, length: Index, spacing: Scalar, dtype: DType) -> Tensor:
    return elementwise(lambda k, n, d: k / (n * d), cycles, length, spacing, result=dtype)
