"""The index algebra against plain integers."""

import itertools
import operator
import random

import pytest

from rushlight.compiler.graph import index
from rushlight.compiler.graph.index import Axis, Symbol, flatten, lower, unflatten, upper
from rushlight.compiler.graph.term import substitute

SIZE = Symbol(0, 1, 5)
A, B, C = Axis("a", 7), Axis("b", SIZE), Axis("c", 4)
POINTS = [
    {SIZE: size, A: a, B: b, C: c}
    for size in range(1, 6)
    for a, b, c in itertools.product(range(7), range(size), range(4))
]
DIVISORS = (1, 2, 3, 4, 6, 8, 12, SIZE, SIZE * 2, SIZE + 1)


def random_pair(rng, depth):
    """A symbolic index, and a function that computes the same with integers."""
    if depth == 0:
        leaf = rng.choice((A, B, C, SIZE, A * 4 + C, A * SIZE + B, rng.randint(-9, 9)))
        return leaf, lambda point: substitute(leaf, point)
    (left, of_left), (right, of_right) = (random_pair(rng, rng.randrange(depth)) for _ in range(2))
    symbolic, plain = rng.choice(
        [(each, each) for each in (operator.add, operator.sub, operator.mul)]
        + [(each, each) for each in (operator.floordiv, operator.mod)] * 2
        + [(index.minimum, min), (index.maximum, max)]
    )
    if plain in (operator.floordiv, operator.mod):
        right = rng.choice(DIVISORS)

        def of_right(point):
            return substitute(right, point)

    return symbolic(left, right), lambda point: plain(of_left(point), of_right(point))


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(120):
        term, evaluate = random_pair(rng, 4)
        for point in rng.sample(POINTS, 25):
            assert substitute(term, point) == evaluate(point), term
            assert lower(term) <= evaluate(point) <= upper(term), term


@pytest.mark.parametrize("shape", [(7, 4, 3), (SIZE, 12, 8), (3, SIZE, SIZE + 2, 2), (SIZE, SIZE)])
def test_a_reshape_and_its_inverse_cancel(shape):
    axes = tuple(Axis(str(dim), size) for dim, size in enumerate(shape))
    assert unflatten(flatten(axes, shape), shape) == axes
    position = Axis("flat", index.prod(shape))
    assert flatten(unflatten(position, shape), shape) == position
