import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from exir.support import (
    Lambda,
    Stock,
    assert_runs,
    assert_runs_on_stock,
    assert_same,
    exported,
    operators_of,
    read,
    values_of,
)
from torch.export import Dim

import rushlight
from rushlight.errors import UnsupportedError
from rushlight.formats import schema
from rushlight.formats.metadata import Extent, InputInfo, Range

ASSERTION = "executorch_prim::sym_ite.Scalar"


def info_of(program):
    return read(program).metadata.methods["forward"]


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


def test_inputs_have_the_users_names_and_symbols():
    class Model(torch.nn.Module):
        def forward(self, X, input, scale, *, extras):
            return X.sum() + input.sum() * scale + extras["a"].sum()

    n = Dim("n", min=2, max=8)
    program = rushlight.export(
        Model(),
        (torch.ones(16, 3), torch.ones(4), 2.0),
        {"extras": {"a": torch.ones(5)}},
        ({0: 4 * n}, {0: n}, None, {"a": {0: n + 1}}),
    )
    assert info_of(program).symbols == {"n": Range(2, 8)}
    assert info_of(program).inputs == [
        InputInfo("X", [Extent("n", 4, 0), 3]),
        InputInfo("input", [Extent("n", 1, 0)]),
        InputInfo("scale", None),
        InputInfo("extras['a']", [Extent("n", 1, 1)]),
    ]
    assert values_of(program, schema.Tensor)[0].sizes == [32, 3]


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["fresh", "pt2"])
def test_what_ranges_enforce_needs_no_instructions(prepare):
    def function(x):
        torch._check(x.shape[0] <= 40)
        return x * 2 if x.shape[0] % 4 == 0 and x.shape[0] > 5 else x

    axes = ({0: 4 * Dim("n", min=2, max=8)},)
    program = rushlight.export(prepare(exported(function, torch.ones(16), dynamic=axes)))
    assert operators_of(program) == ["aten::mul.out"]
    assert list(info_of(program).symbols.values()) == [Range(2, 8)]
    assert_same(Stock(program)(torch.ones(32)), torch.full((32,), 2.0))


@pytest.mark.parametrize("prepare", [lambda program: program, reloaded], ids=["fresh", "pt2"])
def test_a_branch_on_a_size_that_no_range_covers_is_checked_when_running(prepare):
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    axes = ({0: Dim.DYNAMIC(max=12)},)
    program = rushlight.export(prepare(exported(function, torch.ones(6), dynamic=axes)))
    assert_same(Stock(program)(torch.ones(9)), torch.full((9,), 2.0))
    with pytest.raises(RuntimeError):
        Stock(program)(torch.ones(7))


def test_a_size_made_of_other_sizes():
    axes = [{0: Dim.DYNAMIC(max=6)}, {0: Dim.DYNAMIC(max=6)}, {0: Dim.AUTO}]
    inputs = torch.ones(2), torch.ones(3), torch.ones(5)
    program = rushlight.export(
        exported(lambda a, b, c: torch.cat([a, b]) + c, *inputs, dynamic=tuple(axes))
    )
    assert_same(
        Stock(program)(torch.ones(6), torch.ones(5), torch.ones(11)), torch.full((11,), 2.0)
    )
    with pytest.raises(RuntimeError):
        Stock(program)(torch.ones(2), torch.ones(3), torch.ones(1))


def test_checks_on_numbers_read_from_tensors_stay():
    def function(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n] + n

    x = torch.arange(8.0)
    program = assert_runs(Lambda(function), (x, torch.tensor(2)), (x, torch.tensor(4)))
    with pytest.raises(RuntimeError):
        Stock(program)(x, torch.tensor(0))


def test_sizes_that_depend_on_data():
    calls = [(torch.tensor(values),) for values in ([1.0, 0, 2], [1.0, 1, 1], [0.0, 0, 3])]
    program = assert_runs_on_stock(Lambda(lambda x: x.nonzero() + 1), *calls)
    assert ASSERTION not in operators_of(program)
    with pytest.raises(UnsupportedError, match=r"no upper bound.*torch\._check"):
        rushlight.export(Lambda(lambda n: torch.zeros(n.item())), (torch.tensor(3),))


@pytest.mark.parametrize(
    ("dim", "expected"),
    [(Dim("batch"), Range(0, 5)), (Dim.AUTO, Range(1, 5))],
    ids=["named", "auto"],
)
def test_an_axis_without_a_maximum_is_bounded_by_the_example(dim, expected):
    with pytest.warns(UserWarning, match=r"Axis 0 of input 'input'.* 5, .*Dim\(.*max="):
        program = rushlight.export(torch.nn.ReLU(), (torch.ones(5, 2),), dynamic_shapes=({0: dim},))
    assert list(info_of(program).symbols.values()) == [expected]


def test_arithmetic_on_sizes():
    def function(x):
        n = x.shape[1]
        return (
            F.pad(x, (0, 16 - n)),
            x.reshape(n * 2) / n,
            x + (3 - n) % 5 + (3 - n) // 2 + n**2,
            x * math.floor(n / 3) + math.ceil(n / 3) + torch.sym_max(n, 7),
            torch.arange(n),
            n * 2,
        )

    calls = [(torch.randn(2, n),) for n in (5, 2, 11, 15)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        axes = (({1: Dim("n", min=2, max=15)},),)
        assert_runs(Lambda(function), *calls, dynamic_shapes=axes)
