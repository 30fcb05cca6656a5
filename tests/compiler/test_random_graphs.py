"""Seeded random graphs against PyTorch, with guard pages around every buffer."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiler.guarded import Guarded
from oracle import assert_matches, exported
from selection import slow_except
from torch.export import Dim

import rushlight
from rushlight.compiler.processors import host_targets

SIZES = (1, 2, 3, 5, 7, 8, 9, 12, 16, 17, 31, 33)
LEAST, MOST = 3, 21
# Values are near 1, so a result that cancels to 0, as the mean of a norm does, is rounding noise.
SCALE = 0.1
STEPS = []


def step(function):
    """`function(rng, x, fixed)` gives an operation on `x`; `fixed` lists its static axes."""
    STEPS.append(function)
    return function


def any_axis(rng, x):
    return rng.randrange(x.dim())


@step
def pointwise(rng, x, fixed):
    choices = torch.tanh, torch.relu, torch.sin, F.gelu, F.silu, lambda t: t * 0.5 + 1, torch.abs
    return rng.choice(choices)


@step
def with_a_weight(rng, x, fixed):
    shape = [size if dim in fixed and rng.random() < 0.6 else 1 for dim, size in enumerate(x.shape)]
    weight, combine = torch.randn(shape), rng.choice((torch.add, torch.mul, torch.maximum))
    return lambda t: combine(t, weight)


@step
def with_itself(rng, x, fixed):
    dim = any_axis(rng, x)
    other = rng.choice((lambda t: t.flip(dim), lambda t: t.mean(dim, True), torch.sigmoid))
    return lambda t: t * other(t) - t


@step
def permute(rng, x, fixed):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda t: t.permute(order)


@step
def join_axes(rng, x, fixed):
    dim = rng.randrange(x.dim() - 1)
    return lambda t: t.flatten(dim, dim + 1)


@step
def split_an_axis(rng, x, fixed):
    dim = rng.choice(fixed)
    factor = rng.choice([n for n in range(1, 18) if x.shape[dim] % n == 0])
    return lambda t: t.unflatten(dim, (-1, factor))


@step
def strided_slice(rng, x, fixed):
    dim = any_axis(rng, x)
    part = slice(rng.randrange(2), rng.choice((None, None, -1)), rng.choice((1, 1, 2, 3)))
    part = part if dim in fixed else slice(1, None)
    return lambda t: t[(slice(None),) * dim + (part,)]


@step
def broadcast(rng, x, fixed):
    dim, size = any_axis(rng, x), rng.choice((2, 3))
    return lambda t: t.unsqueeze(dim).expand(*t.shape[:dim], size, *t.shape[dim:])


@step
def concatenate(rng, x, fixed):
    dim = any_axis(rng, x)
    return lambda t: torch.cat([t, t.cos(), t][: 2 + dim % 2], dim)


@step
def pad(rng, x, fixed):
    margins = [rng.randrange(3) for _ in range(2 * rng.randint(1, x.dim()))]
    return lambda t: F.pad(t, margins, value=0.25)


@step
def reduction(rng, x, fixed):
    dims = rng.sample(range(x.dim()), rng.randint(1, 2))
    kind, keep = rng.choice((torch.sum, torch.mean, torch.amax)), rng.random() < 0.5
    return lambda t: kind(t, dims, keep).tanh()


@step
def along_an_axis(rng, x, fixed):
    dim, kind = any_axis(rng, x), rng.choice((torch.softmax, torch.log_softmax, torch.cumsum))
    return lambda t: kind(t, dim)


@step
def layer_norm(rng, x, fixed):
    return lambda t: F.layer_norm(t, t.shape[-1:], eps=0.1)


@step
def gather(rng, x, fixed):
    dim = rng.choice(fixed)
    index = torch.randint(x.shape[dim], (rng.choice(SIZES),))
    return lambda t: t.index_select(dim, index)


@step
def scatter(rng, x, fixed):
    dim = rng.choice(fixed)
    index = torch.randint(x.shape[dim], (x.shape[dim],))
    return lambda t: t.index_add(dim, index, t.sin())


@step
def linear(rng, x, fixed):
    dim = rng.choice(fixed)
    weight = torch.randn(rng.choice((*SIZES, 48, 70)), x.shape[dim]) / x.shape[dim] ** 0.5
    return lambda t: F.linear(t.movedim(dim, -1), weight, weight[:, 0])


@step
def product_with_itself(rng, x, fixed):
    attend = rng.random() < 0.5
    return lambda t: F.scaled_dot_product_attention(t, t.sin(), t) if attend else (t @ t.mT).tanh()


@step
def convolution(rng, x, fixed):
    channels = x.shape[fixed[fixed.index(1)]]
    groups = rng.choice([1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
    filters = groups * (1 if groups == channels > 1 else rng.choice(SIZES))
    size, dilation = rng.randint(1, 3), rng.randint(1, 2)
    weight = torch.randn(filters, channels // groups, *[size] * (x.dim() - 2))
    weight /= weight[0].numel() ** 0.5
    stride, padding = rng.randint(1, 2), rng.choice((0, size // 2 * dilation))
    kind = (F.conv1d, F.conv2d)[x.dim() - 3 if x.dim() > 2 else 2]
    return lambda t: kind(t, weight, None, stride, padding, dilation, groups)


@step
def pooling(rng, x, fixed):
    kind, size, stride = (
        rng.choice((F.max_pool2d, F.avg_pool2d)),
        rng.randint(2, 3),
        rng.randint(1, 2),
    )
    return lambda t: kind(t, size, stride, 1)


class Graph(torch.nn.Module):
    """Each operation takes an earlier value, mostly the last. The unused values are the results."""

    def __init__(self, rng, samples, length, steps=STEPS):
        super().__init__()
        values, self.operations = [samples], []
        while len(self.operations) < length:
            source = len(values) - 1 if rng.random() < 0.75 else rng.randrange(len(values))
            x = values[source]
            fixed = [dim for dim in range(x[0].dim()) if len({each.shape[dim] for each in x}) == 1]
            try:
                operation = rng.choice(steps)(rng, x[0], fixed)
                results = [operation(each) for each in x]
            except RuntimeError, ValueError, IndexError:
                continue  # the operation does not suit this shape
            if all(self._is_usable(each, results) for each in results):
                self.operations.append((source, operation))
                values.append(results)

    @staticmethod
    def _is_usable(result, others):
        # torch.export fixes a size that may be 1.
        varying = (n for dim, n in enumerate(result.shape) if n != others[-1].shape[dim])
        return (
            2 <= result.dim() <= 5 and 0 < result.numel() < 60_000 and min(varying, default=2) > 1
        )

    def forward(self, x):
        values = [x]
        for source, operation in self.operations:
            values.append(operation(values[source]))
        used = {source for source, _ in self.operations}
        return [value for number, value in enumerate(values) if number not in used]


def check_graph(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(SIZES[: rng.choice((6, 12))]) for _ in range(rng.randint(2, 4))]
    varying = rng.sample(range(len(shape)), rng.choice((0, 0, 1, 1, 2)))
    picks = [lambda: rng.randint(LEAST + 2, MOST - 1), lambda: LEAST, lambda: MOST]
    samples = [
        torch.randn([pick() if dim in varying else size for dim, size in enumerate(shape)])
        for pick in picks[: 3 if varying else 1]
    ]
    graph = Graph(rng, samples, rng.randint(6, 14))
    dynamic = [{dim: Dim.AUTO(min=LEAST, max=MOST) for dim in varying}] if varying else None
    program = exported(graph, samples[0], dynamic=dynamic)
    model, runs = rushlight.load(program, threads=3), 0
    guarded = [
        Guarded(program, target, (seed + n) % 2, threads=2)
        for n, target in enumerate(host_targets())
    ]
    for x in samples:
        expected = graph(x)
        try:
            assert_matches(model(x), expected, 1e-4, SCALE)
        except rushlight.errors.InputError:
            assert x is not samples[0]  # torch.export narrowed the range to suit the example
            continue
        for run in guarded:
            assert_matches(
                run([x.numpy()], [each.shape for each in expected]), expected, 1e-4, SCALE
            )
        runs += 1
    return runs


@pytest.mark.parametrize("seed", slow_except(range(16), range(8)))
def test_random_graph(seed):
    assert check_graph(seed) > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16, 1000))
def test_many_random_graphs(seed):
    assert check_graph(seed) > 0
