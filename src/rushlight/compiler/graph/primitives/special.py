"""Special functions of float64 values, from their series, recurrences and integrals."""

import math
from collections.abc import Callable, Sequence

from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.primitives import libm, where
from rushlight.compiler.graph.primitives.language import Operand, Value, aligned, variable
from rushlight.compiler.graph.primitives.maths import at_least, at_most, exp, log, polynomial, sqrt

# B(2), B(4), ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_EPSILON = 2.0**-53
_ROOT_PI = math.sqrt(math.pi)


def iterate(
    start: Sequence[Operand], going: Callable[..., Value], step: Callable[..., Sequence[Value]]
) -> list[Value]:
    """Apply `step` to a state while `going` holds of it. Each lane stops on its own."""
    state = [variable(each) for each in aligned(*start)]
    code = state[0].get().function
    with code.forever() as done:
        now = [each.get() for each in state]
        active = going(*now)
        with code.when(~active.any()):
            code.jump(done)
        for each, new, old in zip(state, step(*now), now, strict=True):
            each.set(where(active, new, old))
    return [each.get() for each in state]


def _series(x: Value, ratio: Callable[[Value], Value], terms: int) -> Value:
    """`1 + ratio(1) + ratio(1) * ratio(2) + ...`, over as many lanes as `x` has."""
    return iterate(
        (aligned(x, 1)[1], 1, 1),
        lambda total, term, k: (k <= terms) & (abs(term) > abs(total) * _EPSILON),
        lambda total, term, k: (total + term * ratio(k), term * ratio(k), k + 1),
    )[0]


def _is_whole(x: Value) -> Value:
    return x.eq(primitives.trunc(x))


def digamma(x: Value) -> Value:
    positive = where(x < 0, 1 - x, x)
    result, far = iterate((0, positive), lambda r, v: v < 10, lambda r, v: (r - 1 / v, v + 1))
    tail = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    result = result + log(far) - 0.5 / far - polynomial(1 / (far * far), tail)
    mirrored = result - math.pi / libm("tan", (x - primitives.trunc(x)) * math.pi)
    return where(x < 0, where(_is_whole(x), math.nan, mirrored), result)


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's, by the Euler-Maclaurin formula."""
    s, q = aligned(s, q)
    pole, undefined = (q <= 0) & _is_whole(q), (q <= 0) & ~_is_whole(s)
    total, far, _ = iterate(
        (0, where(pole | undefined, 1, q), 0),
        lambda total, v, k: (k < 10) | (v < 10),
        lambda total, v, k: (total + libm("pow", v, -s), v + 1, k + 1),
    )
    last = libm("pow", far, -s)
    tail, factor = far / (s - 1) + 0.5, s / far
    for k, b in enumerate(_BERNOULLI, 1):
        tail = tail + factor * (b / math.factorial(2 * k))
        factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    total = where(last.eq(0), total, total + last * tail)
    total = where(pole, math.inf, where(undefined, math.nan, total))
    return where(s.eq(1), math.inf, where(s < 1, math.nan, total))


def polygamma(n: Value, x: Value) -> Value:
    """For `n` from 1 on."""
    mirrored = n.eq(1) & (x < 0.5)
    size = zeta(n + 1, where(mirrored, 1 - x, x)) * libm("tgamma", n + 1)
    sine = libm("sin", x * math.pi) / math.pi
    return where(mirrored, 1 / (sine * sine) - size, where(_is_whole(n / 2), -size, size))


def _inverse_error(y: Value, tail: Value) -> Value:
    """The `x` with `erf(x) == y`, given also `1 - y`, which is exact where `y` is not."""
    # Winitzki's approximation, then Halley's method.
    logarithm = log(tail * (2 - tail))
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    x = sqrt(at_least(sqrt(middle * middle - logarithm / 0.147) - middle, 0))

    def step(x: Value, k: Value) -> tuple[Value, Value]:
        error = where(tail < 0.5, tail - libm("erfc", x), libm("erf", x) - y)
        change = error * (_ROOT_PI / 2) / exp(-x * x)
        return x - change / (x * change + 1), k + 1

    return where(tail.eq(0), math.inf, iterate((x, 0), lambda x, k: k < 5, step)[0])


def erfinv(y: Value) -> Value:
    return primitives.copysign(_inverse_error(abs(y), 1 - abs(y)), y)


def ndtri(p: Value) -> Value:
    size = _inverse_error(abs(p * 2 - 1), at_most(p, 1 - p) * 2)
    return primitives.copysign(size * math.sqrt(2), p - 0.5)


def erfcx(x: Value) -> Value:
    far = _series(x, lambda k: (0.5 - k) / (x * x), 12) / (x * _ROOT_PI)
    return where(x > 12, far, exp(x * x) * libm("erfc", x))


def _bessel_asymptote(order: int, x: Value) -> Value:
    return _series(x, lambda k: ((k * 2 - 1) * (k * 2 - 1) - 4 * order**2) / (k * x * 8), 30)


def scaled_bessel_i(order: int, x: Value) -> Value:
    """`I(order, x) * exp(-abs(x))`, for orders 0 and 1."""
    size = abs(x)
    near = _series(x, lambda k: x * x / (k * (k + order) * 4), 60) * exp(-size)
    far = _bessel_asymptote(order, size) / sqrt(size * (2 * math.pi))
    if order == 0:
        return where(size > 20, far, near)
    return where(size > 20, primitives.copysign(far, x), near * x / 2)


def scaled_bessel_k(order: int, x: Value) -> Value:
    """`K(order, x) * exp(x)`. The trapezoid rule converges exponentially on its integral."""
    width = libm("asinh", sqrt(25 / x)) / 64

    def step(total: Value, k: Value) -> tuple[Value, Value]:
        half = libm("sinh", k * width / 2)
        excess = half * half * 2  # cosh(t) - 1
        return total + exp(-x * excess) * (excess * order + 1), k + 1

    total, _ = iterate((aligned(x, 0.5)[1], 1), lambda total, k: k <= 128, step)
    return where(x.eq(0), math.inf, where(x.eq(math.inf), 0, total * width))


def airy(x: Value) -> Value:
    """Ai: its power series near 0, and its asymptotic series on either side."""
    cube, size = x * x * x, abs(x)
    even = _series(x, lambda k: cube / (k * (k * 3 - 1) * 3), 60) / math.gamma(2 / 3)
    odd = _series(x, lambda k: cube / (k * (k * 3 + 1) * 3), 60) * x / math.gamma(1 / 3)
    near = even * 3 ** (-2 / 3) - odd * 3 ** (-1 / 3)
    phase, root = size * sqrt(size) * (2 / 3), sqrt(sqrt(size)) * _ROOT_PI

    def ratio(k: Value) -> Value:
        return (k * 6 - 5) * (k * 6 - 1) / (k * phase * 72)

    decaying = _series(x, lambda k: -ratio(k), 16) * exp(-phase) / (root * 2)
    first = _series(x, lambda k: -ratio(k * 2 - 1) * ratio(k * 2), 11)
    second = _series(x, lambda k: -ratio(k * 2) * ratio(k * 2 + 1), 11) * (5 / 72) / phase
    angle = phase - math.pi / 4
    waving = (libm("cos", angle) * first + libm("sin", angle) * second) / root
    return where(size.eq(math.inf), math.nan, where(x > 5.5, decaying, where(x < -7, waving, near)))


def incomplete_gamma(a: Value, x: Value) -> tuple[Value, Value]:
    """The regularised lower and upper functions."""
    a, x = aligned(a, x)
    near, front = x < a + 1, exp(a * log(x) - x - libm("lgamma", a))
    lower = front / a * _series(x, lambda k: where(near, x / (a + k), 0), 1 << 20)

    def lentz(value: Value, k: Value, c: Value, d: Value, change: Value) -> tuple[Value, ...]:
        above, below = k * (a - k), x + 1 - a + k * 2
        c, d = below + above / c, 1 / (below + above * d)
        return value * c * d, k + 1, c, d, c * d

    first = 1 / (x + 1 - a)
    fraction = iterate(
        (first, 1, math.inf, first, 0),
        lambda f, k, c, d, change: ~near & (abs(change - 1) > 4 * _EPSILON) & (k < 1 << 20),
        lentz,
    )[0]
    upper = where(x.eq(math.inf) | a.eq(0), 0, front * fraction)
    lower = where(x.eq(0) | a.eq(math.inf), 0, lower)
    near = (near | x.eq(0) | a.eq(math.inf)) & a.ne(0)
    invalid = (a < 0) | (x < 0) | (a.eq(0) & ~(x > 0)) | (a.eq(math.inf) & x.eq(math.inf))
    return (
        where(invalid, math.nan, where(near, lower, 1 - upper)),
        where(invalid, math.nan, where(near, 1 - lower, upper)),
    )
