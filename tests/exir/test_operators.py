"""What we write gives PyTorch's answers in stock ExecuTorch, and in our own runtime."""

import pytest
import torch
import torch.nn.functional as F
from exir.support import Lambda, assert_runs, assert_runs_on_stock, operators_of
from oracle import check
from torch import nn


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def channels_last(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def test_layers():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(8, 4),
        nn.LayerNorm(4),
        nn.GELU(),
        nn.Softmax(-1),
    )
    model(randn(4, 3, 8, 8))
    program = assert_runs(model.eval(), (randn(2, 3, 8, 8),))
    assert "aten::_native_batch_norm_legit_no_training.out" in operators_of(program)


def test_argument_and_result_conventions():
    def function(x, index):
        return (
            x.max(1),
            x.split([1, 3], 1),
            torch.cat([torch.tensor([]), x, x], 1),
            x[:, index],
            x.sum(0, dtype=torch.float64),
            x.mean(),
            torch.arange(4) + torch.full((4,), 2),
            x.masked_fill(x < 0, float("-inf")),
            F.gelu(x, approximate="tanh"),
            F.normalize(x),
            F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
            x.to(torch.int32),
            torch.empty_like(x).fill_(2),
        )

    assert_runs(Lambda(function), (randn(3, 4), torch.tensor([2, 0])))


def test_shifts_and_scalars_on_the_left():
    def function(x, by):
        return x << 1, x >> 2, x << by, x >> by, 1 << by, torch.remainder(7, by), 7.5 % x

    inputs = torch.tensor([[-9, 4, 33], [1, 2, 3]], dtype=torch.int32)
    assert_runs(Lambda(function), (inputs[0].clone(), inputs[1].clone()))


def test_one_dimensional_layers():
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.AvgPool1d(2), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(2), nn.GRU(2, 3)
    )
    assert_runs(model.eval(), (randn(1, 2, 18),))


def test_results_that_are_inputs_constants_repeats_or_python_values():
    def function(self, x):
        y = x + 1
        return x, self.table, y, y, y.view(-1), 3, 2.5, True, None

    assert_runs(Lambda(function, table=randn(2)), (randn(2, 2),), (randn(2, 2) + 1,))


def test_empty_and_scalar_tensors():
    module = Lambda(
        lambda self, x: (x * self.one, torch.cat([self.none, x[None]])), one=randn(), none=randn(0)
    )
    assert_runs(module, (randn(),))


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.half, torch.bfloat16, torch.int32, torch.uint8],
    ids=str,
)
def test_python_scalars_keep_promotion_and_precision(dtype):
    def function(x):
        return (
            x + 1,
            x * 0.1,
            x / 300,
            3 - x,
            x // 2,
            x * True,
            x > 2.5,
            x[1] * 2,
            x * x[1].double(),
        )

    x = torch.tensor([1, 2, 3, 50, 77]).to(dtype)
    tight = {"rtol": 1e-15, "atol": 0} if dtype == torch.float64 else {}
    assert_runs(Lambda(function), (x,), **tight)


def test_scalar_beyond_a_narrow_type_is_not_rounded_to_it():
    x = torch.tensor([1e-3, 0.5], dtype=torch.half)
    program = assert_runs(Lambda(lambda x: x * 1e5), (x,))
    assert operators_of(program) == ["aten::mul.Scalar_out"]


def test_channels_last_inputs_and_parameters():
    def function(self, x):
        return (
            torch.cat([x, x], 1),
            F.pad(x, (1, 1), value=3),
            x + self.weight,
            x.permute(0, 2, 3, 1).view(2, -1),
            x.contiguous().contiguous(memory_format=torch.channels_last) * 2,
            F.adaptive_avg_pool2d(x, 1),
            self.conv(x[:1, :1]),
        )

    conv = nn.Conv2d(1, 4, 1).to(memory_format=torch.channels_last)
    weight = nn.Parameter(channels_last(2, 3, 4, 5) + 1)
    assert_runs(Lambda(function, weight=weight, conv=conv), (channels_last(2, 3, 4, 5),))


def test_the_staged_interface_writes_operators_that_only_stock_may_have():
    def function(x):
        return x.topk(2, dim=1), F.interpolate(x, scale_factor=2.0, mode="bilinear")

    assert_runs_on_stock(Lambda(function), (channels_last(2, 3, 4, 5),))


def test_strided_inputs_and_constants():
    table = randn(6, 8)
    module = Lambda(
        lambda self, x: (x @ self.transposed, x + self.sliced, x + self.broadcast, x + self.tail),
        transposed=table[:, :4].t(),
        sliced=table[::2, ::2],
        broadcast=table[0, :4].expand(3, 4),
        tail=table[5, 4:],
    )
    assert_runs(module, (randn(6, 8)[::2, 1::2],))


def test_as_strided_addresses_the_storage_behind_a_view():
    def function(x):
        y = x * 2
        return [
            view.as_strided((2, 3), (7, 2)) for view in (y, y[1], y.transpose(1, 2), y.split(1)[1])
        ]

    assert_runs(Lambda(function), (channels_last(2, 3, 4, 5),))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_chunked_linear_cross_entropy_gives_its_gradients(reduction):
    operator = torch.ops.torch_nn._linear_cross_entropy_batch_chunked
    options = reduction, 2, 0.0, 2, "accurate", torch.float32, False, True, True, True
    operands = torch.randn(5, 3), torch.randn(4, 3), torch.tensor([0, 2, 3, 1, 3]), torch.randn(4)
    check(lambda *operands: operator(*operands, *options), *operands, torch.rand(4))
