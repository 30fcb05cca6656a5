"""Random graphs of layers, compiled as if they were large, so that every algorithm gets a turn."""

import math
import random
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from compiler import test_random_graphs as small
from compiler.guarded import Guarded
from compiler.test_pipeline import NOT_IN_FLOAT_NETWORKS
from oracle import assert_matches, exported
from torch.export import Dim

from rushlight.compiler import pipeline
from rushlight.compiler.graph.passes import siblings
from rushlight.compiler.processors import host_target
from rushlight.errors import InputError
from rushlight.formats.pte import ProgramFile

QUICK_SEEDS = (4, 6, 10, 18, 25, 28, 39, 55, 58, 61, 64)
SLOW_ARITHMETIC = {"multiply_adds_per_cycle": 0.05, "skips_zeros": True}
# A machine's numbers and what to skip: as they are, then in favour of Winograd, and of sparsity.
BIASES = ({}, ()), ({"worthwhile_share": 1e9}, ()), (SLOW_ARITHMETIC, ["use_winograd"])
SIDES = [[(30, 45), (9, 20)]] * 4 + [[(60, 200)], [(9, 12), (5, 8), (5, 8)]]


def weights(*shape):
    return torch.randn(shape) / math.prod(shape[1:]) ** 0.5


def convolution(rng, x, fixed):
    channels, rank = x.shape[fixed[fixed.index(1)]], x.dim() - 2
    groups = rng.choice((1, 1, channels, math.gcd(channels, 2)))
    filters = groups * (1 if groups == channels > 1 else rng.choice((2, 5, 8, 11)))
    sizes = [rng.choice((1, 1, 2, 3, 3, 3, 5)) for _ in range(rank)]
    weight, bias = weights(filters, channels // groups, *sizes), torch.randn(filters)
    strides = [rng.choice((1, 1, 1, 2, 3)) for _ in sizes]
    padding = [rng.choice((0, size // 2, size // 2)) for size in sizes]
    dilation, before = rng.choice((1, 1, 1, 2)), rng.choice((torch.relu, torch.clone))
    kind = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return lambda t: kind(before(t), weight, bias, strides, padding, dilation, groups)


def transposed_convolution(rng, x, fixed):
    weight = weights(x.shape[fixed[fixed.index(1)]], 4, *[rng.randint(2, 3)] * 2)
    stride = rng.randint(1, 2)
    return lambda t: F.conv_transpose2d(t.relu(), weight, stride=stride)


def residual(rng, x, fixed):
    channels = x.shape[fixed[fixed.index(1)]]
    wide, size = channels + rng.choice((1, 8)), rng.choice((3, 5))
    up, window = weights(wide, channels, 1, 1), weights(wide, 1, size, size)
    down = weights(channels, wide, 1, 1)
    return lambda t: (
        t + F.conv2d(F.conv2d(F.conv2d(t, up).relu(), window, None, 1, "same", 1, wide), down)
    )


def projections(rng, x, fixed):
    depth = x.shape[fixed[fixed.index(x.dim() - 1)]]
    q, k, v = (weights(width, depth) for width in (32, 32, rng.choice((32, 64))))
    bias, reach = torch.randn(32), rng.choice((0, 3, 100))

    def attend(t):
        queries, keys, values = F.linear(t, q, bias), F.linear(t, k), F.linear(t, v)
        positions = torch.arange(t.shape[-2])
        visible = (positions < positions[:, None]) & (positions > positions[:, None] - reach)
        return F.scaled_dot_product_attention(queries, keys, values, visible)

    return attend


def feed_forward(rng, x, fixed):
    depth, wide = x.shape[fixed[fixed.index(x.dim() - 1)]], rng.choice((24, 64, 77))
    up, down = weights(wide, depth), weights(depth, wide)
    return lambda t: t + F.linear(F.linear(F.rms_norm(t, (depth,), eps=0.1), up).relu(), down)


def statistics(rng, x, fixed):
    return lambda t: (t - t.amax(-1, True)).sin().softmax(-1) * t.mean(-1, True) + t


PICTURES = [convolution] * 6 + [residual, transposed_convolution, small.pooling, small.pad]
SEQUENCES = [projections, feed_forward, statistics, small.layer_norm] * 2 + [small.linear]
BOTH = [small.pointwise, small.concatenate, small.with_itself, small.strided_slice]
BOTH += [small.with_a_weight, small.permute]


@cache
def network(seed):
    """The module, its program, its inputs, and the state of the generator after them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = rng.choice((1, 1, 2, 9))
    if seed % 3:
        sides = [rng.randint(*limits) for limits in rng.choice(SIDES)]
        shape, steps, varying = [batch, rng.choice((1, 3, 8)), *sides], PICTURES, 2
    else:
        shape, steps, varying = [batch, rng.randint(20, 70), rng.choice((32, 40))], SEQUENCES, 1
    most = shape[varying] + 9
    lengths = [shape[varying], *rng.choice(((), (), (8, most)))]
    samples = [torch.randn(*shape[:varying], n, *shape[varying + 1 :]) for n in lengths]
    graph = small.Graph(rng, samples, rng.randint(3, 7), steps + BOTH)
    dynamic = [{varying: Dim.AUTO(min=8, max=most)}] if len(samples) > 1 else None
    program = exported(graph, samples[0], dynamic=dynamic)
    return graph, program, samples, rng.getstate()


def target_with(**numbers):
    target = host_target()
    return target._replace(machine=target.machine._replace(**numbers))


def assert_right(run, graph, samples):
    for x in samples:
        expected = graph(x)
        try:
            results = run([x.numpy()], [each.shape for each in expected])
        except InputError:
            assert x is not samples[0]  # torch.export narrowed the range to suit the example
            continue
        assert_matches(results, expected, 1e-4, small.SCALE)


def check_network(seed):
    """Returns the names of its kernels."""
    graph, program, samples, state = network(seed)
    (rng := random.Random()).setstate(state)
    cache_bytes, kernels = rng.choice((4096, 8192)), set()
    for apart in (True, False):
        numbers, skip = rng.choice(BIASES)
        target = target_with(cache_bytes=cache_bytes, **numbers)
        run = Guarded(program, target, seed % 2, rng.choice((1, 2, 7)), apart, skip)
        kernels.update(run.kernels)
        assert_right(run, graph, samples)
    return kernels


def check_skipping(seed, names):
    """Returns the names that mattered. Skipping any other leaves the schedule as it was."""
    graph, program, samples, _ = network(seed)
    target = target_with(cache_bytes=4096, worthwhile_share=1e9, **SLOW_ARITHMETIC)

    def schedule(*skip):
        job = pipeline.Job(ProgramFile(program, "network"), target, skip=skip)
        job = pipeline.run(job, (*pipeline.GRAPH, *pipeline.SCHEDULE))
        return [*map(str, job.methods), str(job)]

    usual = schedule()
    mattering = [name for name in names if schedule(name) != usual]
    for name in mattering:
        assert_right(Guarded(program, target, seed % 2, 2, False, [name]), graph, samples)
    return mattering


def test_random_networks_reach_every_algorithm():
    with patch.object(siblings, "_merge", wraps=siblings._merge) as merge:
        kernels = {name for seed in QUICK_SEEDS for name in check_network(seed)}
    wanted = ["winograd", "attention", "+depthwise+", "reduce+reduce", "sparse"]
    assert [kind for kind in wanted if not any(kind in name for name in kernels)] == []
    assert merge.called


def test_random_networks_are_right_with_each_pass_skipped():
    left = set(pipeline.OPTIONAL).difference(NOT_IN_FLOAT_NETWORKS)
    for seed in QUICK_SEEDS:
        left.difference_update(check_skipping(seed, sorted(left)))
    assert not left


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500))
def test_many_random_networks(seed):
    check_network(seed)
    check_skipping(seed, pipeline.OPTIONAL)
    network.cache_clear()
