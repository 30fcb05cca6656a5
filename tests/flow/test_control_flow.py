"""Our branches and loops, on ExecuTorch's runtime and on ours."""

import pytest
import torch
from exir.support import Lambda, Stock, assert_runs, assert_same, exported, operators_of, read
from torch import cond, nn, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import rushlight
from rushlight.compiler.graph.operators.registry import OPERATORS
from rushlight.errors import UnsupportedError
from rushlight.exir import ExportPass, to_edge

aten = torch.ops.aten
ROWS = {0: Dim("rows", max=9)}


def on_both(program):
    return Stock(program), rushlight.load(program.buffer)


def test_branches_nest_and_take_any_predicate():
    def function(x, y):
        def inner(a, b):
            return cond(b.sum() > 0, lambda c: c.sin(), lambda c: c.reshape(-1, 4) + 5, (a,))

        nested = cond(x.sum() > 0, inner, lambda a, b: a * b[0], (x, y))
        by_size = cond(x.shape[0] > 4, lambda: (x + 1, y * 2), lambda: (x - 1, y.clone()))
        by_number = cond(y[0, 0].relu(), lambda: y + 1, lambda: y - 1)
        return nested.relu() + x, by_size, by_number

    y = torch.rand(3, 4)
    calls = [(a * torch.rand(n, 4), b * y) for n in (5, 2, 9) for a in (1, -1) for b in (1, -1)]
    assert_runs(Lambda(function), *calls, dynamic_shapes=((ROWS, None),))


def test_branches_whose_results_differ_in_size():
    def function(x):
        chosen = cond(x.sum() > 0, lambda: torch.cat([x, x + 1]), lambda: x[:2] * 3)
        found = cond(
            x.sum() > 0, lambda: (x[:, 0] > 0.5).nonzero()[:, 0] + 0, lambda: torch.arange(2)
        )
        return chosen.exp(), chosen.sum(0), found + 1

    calls = [(sign * torch.rand(n, 3),) for n in (5, 3, 9) for sign in (1, -1)]
    assert_runs(Lambda(function), *calls, dynamic_shapes=(({0: Dim("n", min=3, max=9)},),))


def test_a_while_loop_runs_as_often_as_an_input_says():
    def function(x, n):
        kept = x.sin()  # Its last use is early in the body, and later trips need it too.

        def body(i, a):
            return i + 1, ((a + kept).tanh() * 2).cos() - a.mean()

        return while_loop(lambda i, a: i < n, body, (torch.tensor(0), x * 2))

    calls = [(torch.randn(rows, 4), torch.tensor(n)) for rows, n in ((5, 3), (2, 0), (9, 7))]
    assert_runs(Lambda(function), *calls, dynamic_shapes=((ROWS, None),))


def test_carries_swap_and_may_be_integers():
    def function(x, y, n):
        def body(i, j, k, a, b):
            return i + 1, k, j, b.clone(), a + x[i % 3] * j

        return while_loop(lambda i, *rest: n > i, body, (0, 1, 5, x + 0, y))

    x, y = torch.randn(2, 3)
    assert_runs(Lambda(function), *[(x, y, torch.tensor(n)) for n in (3, 0, 1, 4)])


def test_carries_that_are_only_passed_on_swap_too():
    class DropClones(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            if op is aten.clone.default:
                return args[0]
            return super().call_operator(op, args, kwargs, meta)

    def function(x, y, n):
        body = lambda i, a, b: (i - 1, b.clone(), a.clone())  # noqa: E731
        return while_loop(lambda i, a, b: i > 0, body, (n, x, y))

    x, y = torch.randn(3), torch.randn(3)
    edge = to_edge(exported(function, x, y, torch.tensor(3))).transform([DropClones()])
    body = edge.exported_program().graph_module.while_loop_body_graph_0
    assert aten.clone.default not in [node.target for node in body.graph.nodes]
    for run in on_both(edge.to_executorch()):
        assert_same(run(x, y, torch.tensor(3))[1:], [y, x])
        assert_same(run(x, y, torch.tensor(2))[1:], [x, y])


def test_loops_and_branches_nest():
    def function(x, y):
        def halve(row):
            return while_loop(lambda r: r.abs().sum() > 0.5, lambda r: (r / 2,), (row,))[0]

        def step(carry, row):
            row = cond(row[0] > 0, halve, lambda r: r * 3, (row,))
            carry = map_rows(lambda line: (line * 0.5 + row).tanh(), carry)
            return carry, (torch.cat([carry, carry]), row.sum())

        return scan(step, y.clone(), x)

    calls = [(torch.randn(n, 4), torch.randn(m, 4)) for n, m in ((5, 4), (2, 6), (9, 2))]
    assert_runs(Lambda(function), *calls, dynamic_shapes=((ROWS, {0: 2 * Dim("m", max=3)}),))


def test_a_loop_over_no_rows():
    def function(x, y):
        doubled = map_rows(lambda row: row * y, x)
        return doubled + 1, scan(lambda c, row: (c + row, c * row), y.clone(), x)

    x, y = torch.randn(5, 4), torch.randn(4)
    for run in on_both(rushlight.export(exported(function, x, y, dynamic=(ROWS, None)))):
        assert_same(run(x, y), function(x, y))
        assert_same(run(x[:0], y), [x[:0], y, x[:0]])
        assert_same(run(x[:3], y), function(x[:3], y))


class Gated(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), second
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        x = cond(x.sum() > 0, lambda a: self.first(a) * 2, lambda a: self.second(a), (x,))
        return map_rows(lambda row: self.first(row) * self.calls + torch.tensor([1, 2, 3, 4]), x)


def test_bodies_use_weights_and_state_and_name_their_layers():
    x = torch.rand(3, 4)
    program = assert_runs(nn.Sequential(Gated(nn.Linear(4, 4))), (x,), (-x,), (x,))
    modules = read(program).metadata.methods["forward"].modules
    assert set(modules) - {""} == {"0", "0.first", "0.second"}
    assert "aten::addmm.out" in operators_of(program)


def test_a_refusal_inside_a_body_names_the_layer_that_branches(monkeypatch):
    monkeypatch.delitem(OPERATORS, "aten::atan.out")
    model = nn.Sequential(Gated(Lambda(torch.atan)))
    with pytest.raises(UnsupportedError, match=r"atan.*in 0"):
        rushlight.export(model, (torch.rand(3, 4),))
