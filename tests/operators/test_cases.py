"""Kinds of fault that have hurt the users of other runtimes: layout, arithmetic, rare operators."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGET_NAMES, assert_matches, check
from torch import nn

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def layouts(x):
    """The same values, under other strides."""
    return [(last(x),), (x.mT.contiguous().mT,), (x.repeat_interleave(2, -1)[..., ::2],), (x,)]


def test_strides_never_change_an_answer():
    x = torch.randn(1, 3, 4, 5)
    model = check(lambda x: x * 2, x)
    for (given,) in [*layouts(x), (x[:, :1].expand_as(x),)]:
        assert_matches(model(given), given * 2)


@pytest.mark.parametrize("traced_as", [last, torch.clone])
def test_operators_on_channels_last(traced_as):
    def each(x):
        return (
            *(torch.cat([x, -x], dim) for dim in range(4)),
            *(x.topk(2, dim=1), x.sort(2), x.cumsum(1), x.argmax(), x.softmax(1)),
            *(F.pad(x, (1, 2), value=3), F.pad(x, (0, 1, 2, 0, 1, 1), value=3)),
            *(F.pad(x, (1, 2, 2, 1), "reflect"), F.interpolate(x, (7, 6), mode="bilinear")),
            *(F.max_pool2d(x, 2, return_indices=True), x.flatten(1), x[x > 0], x.roll(3)),
        )

    x = torch.randn(2, 3, 4, 5)
    check(each, traced_as(x), also=layouts(x))


def test_stored_tensors_may_have_any_strides():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(last(torch.randn(2, 3, 4, 5)))
            self.register_buffer("turned", torch.randn(5, 4).T)
            self.register_buffer("gapped", torch.randn(12)[2::2])
            self.repeated = torch.randn(4, 1).expand(4, 5)

        def forward(self, x):
            return x + self.weight, x * self.turned, x - self.gapped, x + self.repeated

    x = torch.randn(2, 3, 4, 5)
    check(Shifted(), x, also=layouts(x))


@pytest.mark.parametrize("shape", [(1, 1, 6, 9), (2, 3, 1, 1), (1, 3, 1, 9)])
def test_strides_that_fit_two_dim_orders(shape):
    x = torch.randn(shape)
    layer = nn.Conv2d(shape[1], 4, 1).to(memory_format=torch.channels_last)
    check(layer, x.to(memory_format=torch.channels_last), also=layouts(x))


def test_the_two_gelus_differ_as_in_pytorch():
    def each(x):
        exact, approximate = F.gelu(x), F.gelu(x, approximate="tanh")
        return exact, approximate

    x = torch.linspace(-4, 4, 801)
    exact, approximate = map(torch.as_tensor, check(each, x, targets=TARGET_NAMES)(x))
    expected = torch.sub(*each(x.double())).float()
    assert expected.abs().max() > 4e-4
    torch.testing.assert_close(exact - approximate, expected, rtol=0, atol=2e-6)


def test_a_fused_activation_is_never_dropped():
    def each(x, y):
        results = x * y, x + y, x - y, x / y, x @ y.T, F.conv1d(x, y[None, :, :3]), x.sum(0)
        activations = F.relu, F.relu6, F.hardtanh, F.hardswish, F.leaky_relu, torch.sigmoid
        return [
            activation(result * n)
            for result in results
            for n, activation in enumerate(activations, 1)
        ], (x * y).relu()

    check(each, torch.randn(3, 11), torch.randn(3, 11), targets=TARGET_NAMES)


@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 1024), (torch.float16, 4096)])
def test_halves_accumulate_in_float32(dtype, length):
    def each(x):
        return (
            *(x.sum(), x.mean(), x.softmax(0), x.log_softmax(0), x.cumsum(0), x @ x, x.norm()),
            *(x.logsumexp(0), x.var(), F.avg_pool1d(x[None], length), x.expand(3, -1).T.sum(0)),
        )

    x = torch.ones(length, dtype=dtype)
    assert float(check(each, x, targets=TARGET_NAMES)(x)[0]) == length


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, *INTEGERS])
def test_floor_division_rounds_down(dtype):
    def each(a, b):
        return a // b, a // 2, a // -2, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")

    a, b = torch.tensor([[-7, 7, -6, 0], [2, -2, 3, 5]], dtype=dtype)
    assert check(each, a.clone(), b.clone())(a, b)[0].tolist() == [-4, -4, -2, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_nan_passes_through(dtype):
    def each(x, y):
        return (
            *(x.relu(), F.relu6(x), F.hardtanh(x), F.leaky_relu(x), F.elu(x), x.abs(), x.tanh()),
            *(torch.maximum(x, y), torch.maximum(y, x), torch.minimum(x, y), torch.minimum(y, x)),
            *(x.clamp(-1, 1), x.clamp(min=y), y.clamp(max=x), torch.fmax(x, y), torch.fmin(y, x)),
            *(x.amax(), x.amax(0), x.amax(1), x.amin(1), x.max(1), x.argmin(1), x.cummax(1)),
            *(F.max_pool1d(x, 3), x.topk(3).values, x.median(1).values, x.softmax(1)),
        )

    x, y = torch.randn(2, 5, 37, dtype=dtype)
    x[0, 0] = x[1, 17] = x[2, 36] = math.nan
    x[3, 4] = y[0, 0] = y[3, 5] = math.inf
    x[4, 9] = y[1, 17] = -math.inf
    check(each, x, y.clone(), targets=TARGET_NAMES)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv3d(2, 3, 3, padding=1),
        lambda: nn.Conv3d(2, 4, (1, 2, 3), (2, 1, 2), dilation=(1, 2, 1), groups=2),
        lambda: nn.ConvTranspose3d(2, 3, 3, 2, 1, 1),
    ],
)
def test_convolution_in_three_dimensions(layer):
    check(layer(), torch.randn(2, 2, 4, 5, 6))


def test_fourier_transform_of_a_length_that_is_no_power_of_two():
    check(lambda x: [torch.fft.rfft(x, n) for n in (400, 397, 7)], torch.randn(2, 400))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_bucketize_on_an_edge(dtype):
    def each(x, edges):
        sides = [
            (torch.bucketize(x, edges, right=right), torch.searchsorted(edges, x, right=right))
            for right in (False, True)
        ]
        return sides, torch.bucketize(x + 0.5, edges, out_int32=True), torch.bucketize(x, edges[:0])

    check(each, torch.arange(-1, 9).to(dtype), torch.tensor([0, 3, 3, 7], dtype=dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_of_negative_integers(dtype):
    x = torch.tensor([-1, -7, -128, 5, -3, -3, 9], dtype=dtype)
    counts = torch.tensor([1, 2, 7, 0, 8 * dtype.itemsize, 100, -1], dtype=dtype)
    check(lambda x, n: (x << n, x >> n, x << 3, x >> 1), x, counts, targets=TARGET_NAMES)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32])
def test_ranges_with_fractions_in_their_ends_and_steps(dtype):
    ranges = (3.1,), (-0.5, 3), (2, 2.5), (0, 5, 1.5), (5, 0.5, -1.9), (0.0, -8.000001, -4.0)
    check(lambda x: [torch.arange(*each, dtype=dtype) * x for each in ranges], torch.tensor(2))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_ranges_of_floats_up_to_a_size(dtype):
    def each(x):
        n = x.shape[0]
        ranges = (0.0, n), (0, n, 2.0), (0.5, n), (0, n, 1.5), (n, -0.25, -1.75)
        return [torch.arange(*ends, dtype=dtype) * x[0] for ends in ranges]

    others = [(torch.ones(n),) for n in range(4, 21)]
    check(each, torch.ones(7), dynamic=[{0: torch.export.Dim("n", min=4, max=20)}], also=others)
