"""Products that do less arithmetic than their definition: Winograd's, and those that skip zeros."""

from functools import cache

import numpy as np
import pytest
import torch
from oracle import assert_matches, check, exported
from parts import Layers
from targets.harness import run_on
from targets.machines import MACHINES
from torch import nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (defines the operators)
from torch.export import Dim

import rushlight
from rushlight.compiler.algorithms.winograd.transforms import transform
from rushlight.compiler.processors import TARGETS


def test_each_transform_is_a_convolution():
    random, count = np.random.default_rng(0), 0
    for outputs, taps, stride in np.ndindex(3, 10, 3):
        if found := transform(outputs + 2, taps + 1, stride + 1):
            x, w = random.normal(size=found.inputs), random.normal(size=taps + 1)
            entering, weighing, leaving = map(np.array, found)
            expected = np.correlate(x, w)[:: stride + 1]
            np.testing.assert_allclose(
                leaving @ (weighing @ w * (entering @ x)), expected, atol=1e-9
            )
            count += 1
    assert count > 50


@cache
def convolutions():
    torch.manual_seed(0)
    pairs = [
        (nn.Sequential(nn.Conv2d(27, 37, 3, padding=1), nn.GELU()), (1, 27, 17, 22)),
        (nn.Conv2d(64, 64, 3, groups=2), (2, 64, 10, 14)),
        (nn.Conv2d(64, 64, 3, stride=2, padding=1), (1, 64, 23, 24)),
        (nn.Conv2d(16, 20, (5, 3), padding=2), (1, 16, 15, 18)),
        (nn.Conv1d(48, 64, 3, padding=1), (1, 48, 101)),
    ]
    model = Layers(layer for layer, _ in pairs)
    inputs = [torch.randn(shape) for _, shape in pairs]
    spoiled = [x.clone() for x in inputs]
    for x in spoiled:
        x.view(-1)[[5, 777, -1]] = torch.tensor([torch.inf, torch.nan, -torch.inf])
    spoiled[0][0].nan_to_num_(torch.nan, 1, 1)  # GELU of infinity differs between CPUs in PyTorch
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False):
        return exported(model, *inputs), [inputs, spoiled], [model(*inputs), model(*spoiled)]


@pytest.mark.parametrize("name", ["avx2", "avx512", "neon"])
def test_winograd_matches_and_keeps_nan_and_infinity_in_their_windows(name):
    program, calls, expected = convolutions()
    artifact, results = run_on(MACHINES[name], TARGETS[name], program, calls)
    assert_matches(results, expected)
    assert sum(each.startswith("winograd") for each in artifact.methods["forward"].kernels) >= 4


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_winograd_with_dynamic_sizes(threads):
    torch.manual_seed(0)
    model, program = dynamic_convolution()
    loaded = rushlight.load(program, threads=threads)
    assert any(each.startswith("winograd") for each in loaded.methods["forward"].kernels)
    for shape in ((1, 32, 2, 2), (3, 32, 40, 33), (1, 32, 5, 48), (2, 32, 8, 3)):
        x = torch.randn(shape) * 100 + 300
        assert_matches(loaded(x), model(x))


@cache
def dynamic_convolution():
    model = nn.Conv2d(32, 40, 3, padding=1)
    sizes = {0: Dim("n", min=1, max=3), 2: Dim("h", min=2, max=48), 3: Dim("w", min=2, max=48)}
    return model, exported(model, torch.randn(2, 32, 9, 11), dynamic=(sizes,))


@cache
def rectified():
    torch.manual_seed(0)
    pairs = [
        (nn.Linear(128, 256), (70, 128)),
        (nn.Linear(189, 123), (1, 189)),
        (nn.Conv2d(50, 250, 2, stride=3, groups=2, dilation=2), (1, 50, 9, 8)),
        (nn.Linear(127, 256), (5, 127)),
    ]
    with torch.no_grad():  # zero times these is NaN
        pairs[-1][0].weight[[3, 200], [126, 0]] = torch.tensor([torch.inf, torch.nan])
        model = Layers(nn.Sequential(nn.ReLU6(), layer, nn.Tanh()) for layer, _ in pairs)
        inputs = [torch.randn(shape) for _, shape in pairs]
        calls = [inputs, [x - 9 for x in inputs], [x + 3 for x in inputs]]
        calls[1][0][4, 64] = torch.nan
        return exported(model, *inputs), calls, [model(*each) for each in calls]


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_skipping_zeros_changes_no_answer(name):
    program, calls, expected = rectified()
    artifact, results = run_on(MACHINES[name], TARGETS[name], program, calls)
    assert_matches(results, expected)
    assert sum("sparse" in each for each in artifact.methods["forward"].kernels) == 4


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_skipping_zeros_is_exact_in_int8(name):
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 28, 1), nn.ReLU(), nn.Conv2d(28, 128, 3, padding=1), nn.ReLU()
    x, model = torch.randn(1, 4, 9, 8), nn.Sequential(*layers, nn.Conv2d(128, 124, 1))
    program = exported(model, x, quantize="int8", calibration=[(x,)])
    artifact, (result,) = run_on(MACHINES[name], TARGETS[name], program, [[x]])
    assert any("int8_matmul_sparse" in each for each in artifact.methods["forward"].kernels)
    assert_matches(result, torch.as_tensor(rushlight.load(program, target="baseline")(x)), 1e-6)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(64, 96), nn.Linear(64, 32, False), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = (each(x).unflatten(2, (-1, 16)).transpose(1, 2) for each in self.children())
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("scheme", [None, "int8-dynamic", "int4"])
def test_queries_keys_and_values_are_one_matmul(monkeypatch, scheme):
    torch.manual_seed(0)
    model, length = Projections(), {1: Dim("length", min=2, max=600)}
    program = exported(model, torch.randn(2, 5, 64), dynamic=(length,), quantize=scheme)
    merged = rushlight.load(program)
    assert sum("matmul" in each for each in merged.methods["forward"].kernels) == 1
    monkeypatch.setenv("RUSHLIGHT_SKIP", "merge_siblings")
    reference = rushlight.load(program) if scheme else model
    for x in (torch.randn(2, length, 64) for length in (2, 19, 531)):
        assert_matches(merged(x), reference(x))


def test_siblings_keep_the_scales_that_do_not_run_along_their_columns():
    weights = torch.randint(-99, 99, (2, 32, 16), dtype=torch.int8)
    first, second = ((each.clone(), torch.rand(16) / 99) for each in weights)

    def layer(x, stored, scales):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
        return x @ dequantize(stored, scales, None, 1, -128, 127, torch.int8).T

    check(lambda x: [layer(x, *each).flip(0).sin() for each in (first, second)], torch.randn(5, 16))


@pytest.mark.parametrize("margins", [(8, 0), (0, 8)])
def test_a_margin_as_wide_as_what_it_pads_is_no_rotation(margins):
    def padded(x):
        return x + nn.functional.pad(torch.ones(x.shape[0], 8), margins)

    check(padded, torch.randn(5, 16), dynamic=[{0: Dim("rows", max=9)}])


class LearnedQueries(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.layer = nn.Parameter(torch.randn(32, 32)), nn.Linear(32, 256)

    def forward(self, x):
        return self.layer(self.queries) + x


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_an_integer_matmul_of_constants_that_is_too_large_to_fold(scheme):
    model, x = LearnedQueries(), torch.randn(32, 256)
    options = {"calibration": [(x,)]} if scheme == "int8" else {}
    program = exported(model, x, quantize=scheme, **options)
    assert_matches(rushlight.load(program)(x), model(x), 0.02)
