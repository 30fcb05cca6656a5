"""Export runs its own file against PyTorch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exir.support import Lambda, assert_same
from oracle import exported
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.backends.example.lowering import ExamplePartitioner
from rushlight.backends.example.payload import BACKEND_ID
from rushlight.backends.example.running import ExampleRunner
from rushlight.compiler.graph.operators import OPERATORS
from rushlight.errors import ExportError, ExportWarning, LimitError
from rushlight.runtime import callbacks

X = torch.linspace(-1, 1, 6).view(2, 3)
ROWS = ({0: Dim("rows", min=0, max=9)},)


def around(function):
    """A model whose layer "1.1" is the function."""
    inner = nn.Sequential(nn.Tanh(), Lambda(function))
    return nn.Sequential(nn.Linear(3, 3), inner, nn.Linear(3, 2)).eval()


def off_in_eager(when):
    """A layer that PyTorch runs in one way and traces in another."""
    return lambda x: x + (0.01 if not torch.compiler.is_exporting() and when(x) else 0)


@pytest.mark.parametrize(
    "options", [{}, {"backend": "xnnpack"}, {"quantize": "int8-dynamic"}], ids=str
)
def test_a_difference_names_the_sizes_and_the_first_layer(options):
    model = around(off_in_eager(lambda x: True))
    with pytest.raises(ExportError, match=r"input has the shape \[2, 3\].* departs is 1\.1\."):
        rushlight.export(model, (X,), **options)
    assert rushlight.export(model, (X,), verify=False, **options).buffer


@pytest.mark.parametrize("rows", [1, 3, 5, 9])
def test_the_edges_of_a_range_are_tried(rows):
    model = around(off_in_eager(lambda x: len(x) == rows))
    with pytest.raises(ExportError, match=rf"input has the shape \[{rows}, 3\]"):
        rushlight.export(model, (torch.randn(4, 3),), dynamic_shapes=ROWS)


def test_no_rows_are_tried():
    def function(x):
        return x.sum() + (not torch.compiler.is_exporting() and not len(x))

    with pytest.raises(ExportError, match=r"shape \[0, 3\]: the result is 0, not 1"):
        rushlight.export(Lambda(function), (X,), dynamic_shapes=(ROWS,))


def test_a_vast_maximum_is_not_tried():
    seen = []
    model = Lambda(
        lambda x: x * 2 if torch.compiler.is_exporting() else seen.append(len(x)) or x * 2
    )
    rushlight.export(model, (X,), dynamic_shapes=(({0: Dim("rows", max=10**9)},),))
    assert set(seen) == {0, 1, 2, 3}


def test_a_loop_that_never_ends_on_other_inputs_is_given_up():
    def function(x):
        return torch.while_loop(lambda y: y.sum() != 0, lambda y: (y - 1,), (x * 1,))

    model = rushlight.load(rushlight.export(Lambda(function), (torch.tensor([3.0]),)).buffer)
    assert model(torch.tensor([5.0]))[0] == 0


def test_sizes_that_only_eager_code_lets_through_are_passed_over():
    def function(x, mask):
        if not torch.compiler.is_exporting() and mask.all():
            return x * 1
        return x * mask[torch.arange(x.shape[0])]

    inputs, hint = (torch.randn(3), torch.ones(3, dtype=torch.bool)), {0: Dim.DYNAMIC(max=6)}
    program = rushlight.export(Lambda(function), inputs, dynamic_shapes=((hint, hint),))
    assert_same(rushlight.load(program.buffer)(*inputs), inputs[0])


def test_state_that_is_held_outside_the_module_shows_on_a_later_call():
    history = []

    def function(x):
        if not torch.compiler.is_exporting():
            history.append(x)
        return x * 2 if len(history) > 3 else x

    with pytest.raises(ExportError, match="on the third call"):
        rushlight.export(Lambda(function), (X,))


def miscompile_sine(monkeypatch, other):
    wrong = {**OPERATORS, "aten::sin.out": OPERATORS[other]}
    monkeypatch.setattr("rushlight.compiler.graph.lifting.lifter.OPERATORS", wrong)


def test_a_fault_in_the_compiler_is_found_in_its_layer(monkeypatch):
    miscompile_sine(monkeypatch, "aten::sinh.out")
    with pytest.raises(ExportError, match=r"departs is 1\.1\."):
        rushlight.export(around(torch.sin), (X,))
    with pytest.raises(ExportError, match=r"departs is 1\.1\."):
        rushlight.export(torch.export.export(around(torch.sin), (X,)))


def test_a_huge_value_hides_no_difference():
    scale = torch.tensor([1e12, 1, 1])
    model = Lambda(lambda x: off_in_eager(lambda x: True)(x) * scale)
    with pytest.raises(ExportError, match="differs from PyTorch"):
        rushlight.export(model, (X * scale,))


def test_a_change_to_an_input_is_compared():
    def function(x):
        if not torch.compiler.is_exporting():
            x.mul_(2)
        return x * 0

    with pytest.raises(ExportError, match="the input args_0, after the call"):
        rushlight.export(Lambda(function), (X,))


def test_a_failed_trace_leaves_no_mark_on_its_example():
    x, dynamic = torch.randn(4, 3), [{0: torch.export.Dim("rows", max=9)}]
    with pytest.raises(ExportError, match="depends on the values"):
        exported(lambda x: x + 1 if x.sum() > 0 else x, x, dynamic=dynamic)
    assert vars(x) == {}


def test_the_module_its_inputs_and_the_generators_are_left_as_they_were():
    def function(self, x):
        self.total.add_(x.mul_(2))
        self.layer.weight.data.mul_(0.5)
        return self.layer(self.total) + torch.rand(2, 1) + 0 * random.random()

    module, x = Lambda(function, total=torch.ones(2, 3), layer=nn.Linear(3, 1)).eval(), X.clone()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    generators = torch.get_rng_state(), random.getstate()
    rushlight.export(module, (x,))
    assert_same((dict(module.state_dict()), x), (before, X), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def test_chance_excuses_only_the_results_that_it_reaches():
    rushlight.export(Lambda(lambda x: (x + torch.randn_like(x), x * 2)), (X,))
    with pytest.raises(ExportError, match=r"result\[1\]"):
        wrong = off_in_eager(lambda x: True)
        rushlight.export(Lambda(lambda x: (x + torch.randn_like(x), wrong(x))), (X,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (300,)).sum(-1),
        lambda x: (x * 0).topk(2).indices,
        lambda x: x.topk(9, sorted=False).values,
        lambda x: torch.empty_like(x),
        lambda x: x.softmax(-1).sum(-1).floor(),
        lambda x: (x.half() @ x.half().T @ x.half()).sin(),
    ],
    ids=["cancelling", "ties", "any order", "unwritten", "on a threshold", "float16"],
)
def test_what_pytorch_leaves_open_is_no_difference(function):
    assert rushlight.export(Lambda(function), (torch.randn(8, 300),)).buffer


class Scaled(ExampleRunner):
    def __init__(self, factor):
        self.factor = factor

    def load(self, payload, compile_specs):
        run = super().load(payload, compile_specs)
        return lambda *inputs: [np.float32(self.factor) * each for each in run(*inputs)]


def test_a_delegate_may_round_coarsely_but_not_be_wrong(monkeypatch):
    model = nn.Sequential(nn.Tanh(), Lambda(lambda x: x * x + x), nn.Softmax(1))
    monkeypatch.setitem(callbacks._backends, BACKEND_ID, Scaled(1.001))
    rushlight.export(model, (X,), backend=ExamplePartitioner())
    monkeypatch.setitem(callbacks._backends, BACKEND_ID, Scaled(1.1))
    with pytest.raises(ExportError, match="departs is 1, or one before it in the same delegate"):
        rushlight.export(model, (X,), backend=ExamplePartitioner())


def test_a_quantized_export_reports_its_error():
    model, x = nn.Linear(64, 32).eval(), torch.randn(16, 64)
    program = rushlight.export(model, (x,), quantize="int4")
    expected = model(x).detach()
    error = (rushlight.load(program.buffer)(x) - expected).norm() / (
        expected - expected.mean()
    ).norm()
    assert program.quantization.errors["the result"] == pytest.approx(float(error), rel=0.15)
    assert "The error of the result is" in str(program.quantization)


def test_a_quantized_file_that_is_wrong_is_not_put_down_to_rounding(monkeypatch):
    miscompile_sine(monkeypatch, "aten::cos.out")
    with pytest.raises(ExportError, match=r"departs is 1\.1\."):
        rushlight.export(around(torch.sin), (torch.randn(64, 3),), quantize="int8-dynamic")


@pytest.mark.parametrize("verify", [True, False])
def test_what_load_would_refuse_is_refused_at_export(verify, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_LIMITS", "memory=1000")
    with pytest.raises(LimitError, match=r"^the exported program needs .* the limit 'memory'"):
        rushlight.export(nn.Linear(300, 300), (torch.ones(9, 300),), verify=verify)


@torch.library.custom_op("checked::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


@pytest.mark.parametrize("verify", [True, False])
def test_a_custom_operator_is_named(verify):
    with pytest.warns(ExportWarning, match="needs the custom operator 'checked::double'"):
        rushlight.export(Lambda(lambda x: double(x)), (X,), verify=verify)


def test_a_registered_operator_is_checked(monkeypatch):
    monkeypatch.setitem(callbacks._operators, "checked::double", lambda x: x * 3)
    with pytest.raises(ExportError, match=r"departs is 1\.1\."):
        rushlight.export(around(lambda x: double(x)), (X,))
