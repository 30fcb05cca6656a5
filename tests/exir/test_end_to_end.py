"""What we export, run by our own runtime."""

import pytest
import torch
from exir.support import Lambda, assert_same, exported
from torch import nn
from torch.export import Dim

import rushlight
from rushlight import runtime
from rushlight.backends.example.lowering import ExamplePartitioner
from rushlight.backends.example.running import BACKEND_ID, ExampleRunner
from rushlight.compiler.graph.operators.registry import OPERATORS
from rushlight.errors import UnsupportedError
from rushlight.exir import to_edge
from rushlight.exir.backend import to_backend

X = torch.linspace(-1, 1, 6).reshape(2, 3)


def load(*args, **kwargs):
    return rushlight.load(rushlight.export(*args, **kwargs).buffer)


def test_keywords_structure_and_properties():
    class Model(nn.Module):
        def forward(self, X, *, scale):
            return {"sum": X + scale, "parts": (X * 2, [X.sin()])}

    model = load(Model(), (X,), {"scale": X + 1}, properties={"labels": ["a"]})
    torch.testing.assert_close(model(scale=X * 3, X=X), Model()(X, scale=X * 3))
    assert model.properties == {"labels": ["a"]}


def test_a_derived_axis_is_enforced():
    axes = ({0: 4 * Dim("n", min=2, max=8)},)
    model = load(exported(lambda x: x * 2 if x.shape[0] > 5 else x, torch.ones(16), dynamic=axes))
    for bad, good in zip((4, 18, 36), (8, 16, 32), strict=True):
        with pytest.raises(rushlight.Error):
            model(torch.ones(bad))
        assert_same(model(torch.ones(good)), torch.full((good,), 2.0))


def test_a_branch_that_the_trace_did_not_take_is_an_error():
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    model = load(exported(function, torch.ones(6), dynamic=({0: Dim.DYNAMIC(max=12)},)))
    with pytest.raises(rushlight.Error):
        model(torch.ones(7))
    assert_same(model(torch.ones(9)), function(torch.ones(9)))


def test_methods_share_state_until_reset():
    total = X + 5
    methods = {
        "add": exported(lambda m, x: m.total.add_(x) + 0, X, total=total),
        "read": exported(lambda m, x: m.total * x, X, total=total),
    }
    model = load(methods)
    assert_same(model.methods["add"](X), total + X)
    assert_same(model.methods["read"](X), (total + X) * X)
    model.reset()
    assert_same(model.methods["read"](X), total * X)


def test_a_mutated_input_is_not_a_result():
    model = load(Lambda(lambda x, y: (x.add_(1) * y, y - 2)), (X.clone(), X.clone()))
    assert_same(model(X.clone(), X), ((X + 1) * X, X - 2))


def test_external_weights(tmp_path):
    module = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
    rushlight.export(module, (X,)).save(tmp_path / "m.pte", external_weights=True)
    assert_same(rushlight.load(tmp_path / "m.pte")(X), module(X))


def test_the_staged_runtime_runs_methods_and_constant_methods():
    edge = to_edge({"sin": exported(torch.sin, X)}, {"sizes": [2, 3]})
    program = runtime.Runtime.get().load_program(edge.to_executorch().buffer)
    assert_same(program.load_method("sin").execute([X]), [X.sin()])
    assert program.load_method("sizes").execute([]) == [2, 3]


def test_delegates_run_between_compiled_regions():
    runtime.register_backend(BACKEND_ID, ExampleRunner())
    whole = to_backend(BACKEND_ID, to_edge(exported(torch.sin, X)).exported_program(), [])
    module = nn.Sequential(
        nn.Linear(3, 3), nn.Tanh(), nn.ReLU(), Lambda(lambda x: x * x + 1), whole
    )
    axes = ({0: Dim("batch", max=8)},)
    assert_same(load(module, (X,), backend=ExamplePartitioner())(X), module(X))
    x = torch.randn(5, 3)
    model = load(module[:-1], (X,), dynamic_shapes=axes, backend=ExamplePartitioner())
    assert_same(model(x), module[:-1](x))


def test_a_custom_operator():
    @torch.library.custom_op("end_to_end::spread", mutates_args=())
    def spread(x: torch.Tensor, by: float) -> tuple[torch.Tensor, torch.Tensor]:
        return x - by, x + by

    spread.register_fake(lambda x, by: (torch.empty_like(x), torch.empty_like(x)))
    runtime.register_operator("end_to_end::spread", lambda x, by: (x - by, x + by))
    module = Lambda(lambda x: torch.mul(*spread(x.exp(), 0.5)))
    assert_same(load(module, (X,))(X), module(X))


def test_export_lists_all_that_cannot_run_with_its_layer(monkeypatch):
    for name in ("aten::atan.out", "aten::cosh.out"):
        monkeypatch.delitem(OPERATORS, name)
    model = nn.Sequential(
        Lambda(torch.atan),
        Lambda(lambda x: x + x.new_ones(x.long().sum().item()).sum()),
        nn.Sequential(Lambda(torch.cosh)),
    )
    with pytest.raises(UnsupportedError) as caught:
        rushlight.export(model, (X,))
    for expected in (r"atan.*\b0\b", r"no upper bound.*\b1\b", r"cosh.*2\.0"):
        caught.match(expected)
