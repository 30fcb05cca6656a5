import math

import pytest
import torch
import torch.nn.functional as F
from exir.support import Lambda, Stock, assert_runs, assert_same, exported, values_of
from oracle import check
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.errors import ExportWarning, InputError, UnsupportedError
from rushlight.formats import schema

X = torch.arange(8.0)


def load(*args, **kwargs):
    return rushlight.load(rushlight.export(*args, **kwargs).buffer)


def test_declared_minima_multiples_and_relations_are_enforced():
    def function(x, y, z):
        return x.view(-1, 4).sum(1) + y[1:] if x.shape[0] > 5 else x, z + 1

    n, m = Dim("n", min=2, max=8), Dim("m", max=3)
    inputs = lambda *sizes: [torch.randn(size) for size in sizes]  # noqa: E731
    model = load(
        exported(function, *inputs(16, 5, 4), dynamic=({0: 4 * n}, {0: n + 1}, {0: 2 * m}))
    )
    for bad, good, reason in [
        ((4, 2, 4), (8, 3, 2), "size 4 .*from 8 to 32 in steps of 4"),
        ((18, 5, 4), (16, 5, 0), "size 18 .*in steps of 4"),
        ((36, 10, 4), (32, 9, 6), "size 36 .*from 8 to 32"),
        ((16, 6, 4), (12, 4, 4), "size 6 .*must be 5"),
    ]:
        with pytest.raises(InputError, match=reason):
            model(*inputs(*bad))
        given = inputs(*good)
        assert_same(model(*given), function(*given))


def test_padding_by_nothing():
    calls = [(torch.randn(2, n),) for n in (7, 16, 2)]
    module = Lambda(
        lambda x: [F.pad(x, (0, 16 - x.shape[1])), F.pad(x, (16 - x.shape[1], 0), value=3)]
    )
    assert_runs(module, *calls, dynamic_shapes=(({1: Dim("n", max=16)},),))


def test_real_and_bitwise_functions_of_sizes():
    def function(x):
        n = x.shape[1]
        attended = F.scaled_dot_product_attention(x[None], x[None], x[None])
        return attended, x * n**-0.5 + torch.sym_sqrt(n) + (n & 5) + (n | 2) + math.trunc(n**1.5)

    calls = [(torch.randn(3, n),) for n in (7, 16, 2)]
    assert_runs(Lambda(function), *calls, dynamic_shapes=(({1: Dim("n", min=2, max=16)},),))


@pytest.mark.filterwarnings("ignore:Axis 0 of input")
@pytest.mark.parametrize("rows", [Dim("rows", max=6), Dim.AUTO], ids=["declared", "by example"])
def test_sizes_that_depend_on_data_are_bounded_by_their_sources(rows):
    def function(x):
        picked = x.masked_select(x > 0)
        return (
            (x > 0).nonzero() * 2,
            picked.exp(),
            x[0].masked_select(x > 0),
            x[x[:, 0] > 0] + 1,
            x.round().unique(),
        )

    program = rushlight.export(Lambda(function), (torch.randn(6, 3),), None, (({0: rows},),))
    assert max(math.prod(each.sizes) for each in values_of(program, schema.Tensor)) <= 100
    model = rushlight.load(program.buffer)
    for x in (torch.randn(6, 3), torch.ones(6, 3), -torch.ones(4, 3), torch.randn(2, 3)):
        assert_same(model(x), function(x))


def test_numbers_from_tensors_as_sizes_and_indices():
    def function(x, numbers):
        count, start, position = numbers.tolist()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        return torch.arange(count) * x[position], x[start:] * 2, x.narrow(0, 0, count).sum()

    calls = [(X, [3, 2, 1]), (X, [8, 0, -1]), (X[:4], [0, 4, 3]), (X[:5], [5, -2, 0])]
    first, *others = [(x, torch.tensor(numbers)) for x, numbers in calls]
    model = check(function, *first, also=others, dynamic=({0: Dim("n", max=8)}, None))
    for numbers in ([5, 0, 0], [-1, 0, 0], [1, 0, 4], [1, 0, -5]):
        with pytest.raises(rushlight.Error):
            model(X[:4], torch.tensor(numbers))


def test_a_failed_check_gives_its_message_and_layer():
    def head(x):
        n = x[0].long().item()
        torch._check(n > 0, lambda: "need {at least} one")
        torch._check(n <= 4)
        torch._assert_async(x[1] >= 0, "the second is negative")
        return x[:n]

    program = rushlight.export(nn.Sequential(nn.Identity(), Lambda(head)), (X + 2,))
    model = rushlight.load(program.buffer)
    for x, message in [
        (X, r"\b1\b.*need \{at least\} one"),
        (X + 5, r"\b1\b.*_check\(n <= 4\) fails"),
        (1 - X * 2, r"\b1\b.*the second is negative"),
    ]:
        with pytest.raises(rushlight.Error, match=message):
            model(x)
        with pytest.raises(RuntimeError):
            Stock(program)(x)
        assert_same(model(X + 3), head(X + 3))


def test_a_size_that_the_trace_is_wrong_for_says_so():
    function = lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1  # noqa: E731
    with pytest.warns(ExportWarning, match=r"is 2, 4, 5, 7, 8, 10 or 11, because of .*% 3 == 0"):
        model = load(exported(function, torch.ones(6), dynamic=({0: Dim.DYNAMIC(max=12)},)))
    with pytest.raises(rushlight.Error, match=r"where args_0.shape\[0\] is 3 to 12 in steps of 3"):
        model(torch.ones(7))


def test_integer_inputs_may_vary():
    def function(x, scale, count):
        return x * scale, torch.ones(count) + x.sum(), scale + count

    program = rushlight.export(
        exported(function, X, 3, 4, dynamic=(None, Dim.DYNAMIC, Dim.DYNAMIC(min=2, max=6)))
    )
    assert_same(Stock(program)(X, 3, 4), function(X, 3, 4))
    model = rushlight.load(program.buffer)
    for scale, count in ((3, 4), (0, 2), (1, 6), (2**40, 3)):
        assert_same(model(X, scale, count), function(X, scale, count))
    with pytest.raises(InputError, match="is 7, but must be from 2 to 6"):
        model(X, 3, 7)


def test_an_integer_that_the_model_branches_on_is_checked():
    function = lambda x, n: x * n if n % 2 else x  # noqa: E731
    model = load(exported(function, X, 3, dynamic=(None, Dim.DYNAMIC)))
    assert_same(model(X, 5), X * 5)
    with pytest.raises(rushlight.Error, match="exported for"):
        model(X, 4)


def test_an_integer_that_sizes_a_tensor_needs_a_maximum():
    with pytest.raises(UnsupportedError, match="no upper bound"):
        rushlight.export(exported(lambda x, n: x.repeat(n), X, 3, dynamic=(None, Dim.DYNAMIC)))


def test_one_example_tensor_may_stand_for_two_inputs():
    model = load(Lambda(lambda x, y: x + 2 * y), (X, X))
    assert_same(model(X, X + 1), 3 * X + 2)


def test_keywords_given_by_position_follow_the_signature():
    class Model(nn.Module):
        def forward(self, a, b, unused=None, c=None):
            return a - b * 2 + c.sum()

    shapes = {"c": {0: Dim("n", max=8)}, "a": None, "b": None}
    model = load(Model(), (X,), {"c": X[:3], "b": X}, shapes)
    assert [port.name for port in model.methods["forward"].signature.inputs] == ["a", "b", "c"]
    assert_same(model(X, X * 3, X[:5]), Model()(X, X * 3, c=X[:5]))
