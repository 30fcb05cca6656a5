"""Quantized layers against PyTorch's reference for the same parameters, on every target."""

from functools import cache

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines quantized_decomposed
import torch.nn.functional as F
from oracle import assert_matches, exported
from parts import Layers
from targets.harness import run_on
from targets.machines import MACHINES, RECORDS, Bochs
from torch import int8, nn, uint8
from torch.export import Dim

import rushlight
import rushlight.quantization.int8  # defines round_to_int8

ops = torch.ops.quantized_decomposed


def limits(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def quantize(x, scale, zero, dtype=int8):
    return ops.quantize_per_tensor(x, scale, zero, *limits(dtype), dtype)


def dequantize(q, scale, zero):
    return ops.dequantize_per_tensor(q, scale, zero, *limits(q.dtype), q.dtype)


def integers(*shape, dtype=int8, extreme=False):
    low, high = limits(dtype)
    if extreme:  # pairs of such products overflow 16 bits
        return torch.where(torch.rand(shape) < 0.8, low if low else high, high if low else low).to(
            dtype
        )
    return torch.randint(low, high + 1, shape, dtype=dtype)


class Layer(nn.Module):
    """Integers in and out, with the output's scale chosen so that few results saturate."""

    def __init__(self, function, shape, zero=3, dtype=int8, asymmetric=False, extreme=False):
        super().__init__()
        self.function, self.zero, self.scale = function, zero, None
        self.register_buffer("weight", integers(*shape, dtype=dtype, extreme=extreme))
        self.register_buffer("scales", torch.rand(shape[0]) * 0.01 + 0.01)
        self.register_buffer(
            "zeros", integers(shape[0], dtype=dtype).long() if asymmetric else None
        )
        self.register_buffer("bias", torch.randn(shape[0]))

    def forward(self, q):
        dtype = self.weight.dtype
        weight = ops.dequantize_per_channel(
            self.weight, self.scales, self.zeros, 0, *limits(dtype), dtype
        )
        y = self.function(dequantize(q, 0.05, self.zero), weight, self.bias)
        self.scale = self.scale or y.abs().max().item() / 120
        return quantize(y, self.scale, -5)


def conv(activation=lambda y: y, **options):
    return lambda x, weight, bias: activation(F.conv2d(x, weight, bias, **options))


def with_residual(x, weight, bias):
    inner = dequantize(quantize(F.conv2d(x, weight, bias), 0.4, 7), 0.4, 7)
    return (inner + x).relu()


@cache
def static_case(channels):
    torch.manual_seed(0)
    pairs = [
        (Layer(F.linear, (37, 70)), integers(9, 70)),
        (Layer(F.linear, (48, 64), zero=-128), integers(1, 64)),
        (Layer(F.linear, (16, 259), zero=127, extreme=True), integers(7, 259, extreme=True)),
        (
            Layer(F.linear, (9, 33), 255, uint8, True, True),
            integers(5, 33, dtype=uint8, extreme=True),
        ),
        (Layer(F.linear, (20, 17), asymmetric=True), integers(3, 17)),
        (Layer(conv(F.relu6, stride=2, padding=1), (16, 3, 3, 3)), integers(1, 3, 9, 11)),
        (Layer(conv(F.relu, padding=1), (21, 10, 3, 3), zero=-128), integers(2, 10, 5, 6)),
        (Layer(conv(padding="same"), (8, 3, 2, 2)), integers(1, 3, 6, 5)),
        (Layer(conv(groups=2, dilation=2), (10, 9, 2, 2)), integers(1, 18, 5, 5)),
        (
            Layer(conv(groups=channels, padding=1), (channels, 1, 3, 3), extreme=True),
            integers(1, channels, 7, 9),
        ),
        (
            Layer(conv(groups=8, stride=2, padding=2), (8, 1, 5, 5), asymmetric=True),
            integers(1, 8, 9, 9),
        ),
        (Layer(with_residual, (12, 12, 1, 1)), integers(1, 12, 12, 11)),
    ]
    model, inputs = Layers(layer for layer, _ in pairs), [x for _, x in pairs]
    expected = model(*inputs)
    return exported(model, *inputs), inputs, expected


def assert_within_one_step(actual, expected):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        steps = (torch.as_tensor(ours).int() - theirs.int()).abs()
        assert steps.max() <= 1 and steps.sum() <= 1 + steps.numel() // 20, f"layer {number}"


@pytest.mark.parametrize("name", MACHINES)
def test_static_layers_are_within_one_step(name):
    # Bochs 2.7 misreads short displacements in EVEX vpinsrb and vpextrw, which remainders use.
    program, inputs, expected = static_case(18 if isinstance(MACHINES[name], Bochs) else 19)
    artifact, (results,) = run_on(MACHINES[name], RECORDS[name], program, [inputs])
    assert_within_one_step(results, expected)
    kernels = artifact.methods["forward"].kernels
    assert sum(kernel.startswith("int8_matmul") for kernel in kernels) == 10
    assert kernels.count("depthwise") == 2


class Dynamic(nn.Module):
    """Per-token activations, with 8-bit weights or groups of 4-bit ones."""

    def __init__(self, columns, depth, group=None):
        super().__init__()
        self.group, low = group, -8 if group else -128
        self.register_buffer("weight", torch.randint(low, -low, (columns, depth), dtype=int8))
        self.register_buffer("scales", torch.rand(columns, depth // (group or depth)) + 0.5)
        self.weight[0] = low

    def forward(self, x):
        scale, zero = ops.choose_qparams_per_token_asymmetric(x, int8)
        q = ops.quantize_per_token(x, scale, zero, -128, 127, int8)
        x = ops.dequantize_per_token(q, scale, zero, -128, 127, int8, torch.float32)
        if self.group:
            options = -8, 7, int8, self.group, torch.float32
            weight = ops.dequantize_per_channel_group(self.weight, self.scales, None, *options)
        else:
            weight = ops.dequantize_per_channel(
                self.weight, self.scales[:, 0], None, 0, -128, 127, int8
            )
        return F.linear(x, weight)


@cache
def dynamic_case(odd):
    torch.manual_seed(0)
    model = Layers(
        [Dynamic(29, odd), Dynamic(40, 128, 32), Dynamic(7, 48, 48), Dynamic(64, 64, 16)]
    )
    calls = [
        [torch.randn(rows, depth) + 1 for depth in (odd, 128, 48)] + [torch.randn(1, 64)]
        for rows in (5, 1, 13)
    ]
    rows = {0: Dim("rows", min=1, max=16)}
    program = exported(model, *calls[0], dynamic=((rows, rows, rows, None),))
    return program, calls, [model(*inputs) for inputs in calls]


@pytest.mark.parametrize("name", MACHINES)
def test_dynamic_layers_match(name):
    program, calls, expected = dynamic_case(76 if isinstance(MACHINES[name], Bochs) else 75)
    artifact, results = run_on(MACHINES[name], RECORDS[name], program, calls)
    assert_matches(results, expected)
    kinds = [kernel[:4] for kernel in artifact.methods["forward"].kernels if "matmul" in kernel]
    assert kinds == ["int8", "int4", "int4", "int4"]


class Grouped(Dynamic):
    """Activations with a scale for each 32, as language models have them."""

    def __init__(self, columns, depth, group=None):
        super().__init__(columns, depth, group)
        self.weight[1] = 7 if group else 127

    def forward(self, x):
        x = torch.ops.rushlight.round_to_int8(x, 32)
        limits = (-8, 7) if self.group else (-128, 127)
        options = *limits, int8, self.group or self.weight.shape[1], torch.float32
        return F.linear(
            x, ops.dequantize_per_channel_group(self.weight, self.scales, None, *options)
        )


@cache
def grouped_case():
    torch.manual_seed(0)
    model = Layers([Grouped(70, 96, 32), Grouped(64, 128, 64), Grouped(21, 64)])
    calls = [[torch.randn(rows, depth) for depth in (96, 128, 64)] for rows in (9, 1, 2, 16)]
    for x in calls[0]:  # the largest sums, and an outlier
        x[0], x[1], x[2, 5] = 1, -1, 1000
    rows = {0: Dim("rows", min=1, max=16)}
    program = exported(model, *calls[0], dynamic=((rows, rows, rows),))
    return program, calls, [model(*inputs) for inputs in calls]


@pytest.mark.parametrize("name", MACHINES)
def test_grouped_activations_match(name):
    program, calls, expected = grouped_case()
    artifact, results = run_on(MACHINES[name], RECORDS[name], program, calls)
    assert_matches(results, expected)
    kinds = [kernel[:4] for kernel in artifact.methods["forward"].kernels if "matmul" in kernel]
    assert kinds == ["int4", "int4", "int8"]


def test_weights_are_never_expanded():
    x = torch.randn(3, 512)
    for layer, share in ((Dynamic(512, 512), 0.26), (Dynamic(512, 512, 32), 0.17)):
        method = rushlight.load(exported(layer, x)).methods["forward"]
        assert method.weight_bytes < share * 4 * layer.weight.numel()
    weights_only = Layer(lambda x, weight, bias: F.linear(x.sin(), weight), (512, 512))
    q = integers(3, 512)
    expected, model = weights_only(q), rushlight.load(exported(weights_only, q))
    assert_within_one_step([model(q)], [expected])
    assert model.methods["forward"].weight_bytes < 0.27 * 4 * 512 * 512


def test_tensors_stay_integers_through_padding_pooling_and_concatenation(capsys, monkeypatch):
    def through(q):
        def again(x):
            return dequantize(quantize(x, 0.1, -7), 0.1, -7)

        x = dequantize(q, 0.1, -7)
        pooled = again(F.max_pool2d(x, 3, 1, 1))
        joined = again(torch.cat([pooled, x], 1))
        added = dequantize(quantize(joined[:, :5] + joined[:, 5:], 0.3, 2), 0.3, 2)
        return quantize(F.pad(joined, (1, 2)), 0.1, -7), quantize(F.avg_pool2d(added, 2), 0.29, 2)

    q = integers(2, 5, 7, 9)
    monkeypatch.setenv("RUSHLIGHT_SHOW", "lay_out")
    assert_within_one_step(rushlight.load(exported(through, q))(q), through(q))
    stored = [
        line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("  t")
    ]
    assert stored and all(dtype.startswith("int8") for dtype in stored)


def test_a_nan_spoils_its_own_row_of_a_dynamic_layer():
    x = torch.randn(3, 32)
    model = rushlight.load(exported(nn.Linear(32, 2), x, quantize="int8-dynamic"))
    x[1, 3] = torch.nan
    assert model(x).isnan().all(1).tolist() == [False, True, False]


def test_a_product_with_a_weight_that_stays_in_float_is_reported():
    class Matmuls(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, 4))

        def forward(self, x):
            return torch.einsum("bi,oi->bo", x, self.weight), self.weight @ x.T, x @ x.T

    program = rushlight.export(Matmuls(), (torch.randn(3, 4),), quantize="int8-dynamic")
    assert list(program.quantization.in_float) == ["einsum", "matmul"]
