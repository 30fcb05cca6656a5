"""Branches and loops as ExecuTorch writes them."""

import pytest
import torch
from executorch.exir import to_edge
from oracle import Function, assert_matches
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import rushlight


def branch(x, y):
    chosen = torch.cond(x.sum() > 0, lambda a, b: a @ b, lambda a, b: (a - 1) @ b * 2, (x, y.T * 3))
    return chosen.relu() + x[:, :1]


def nested_branches(x, y):
    def inner(a, b):
        return torch.cond(b.sum() > 0, lambda c: c.sin(), lambda c: c.reshape(-1, 4) + 5, (a,))

    return torch.cond(x.sum() > 0, inner, lambda a, b: a * b[0], (x, y))


def mapped(x, y):
    return map_rows(lambda row, other: (other @ row).tanh(), x, y) * 2


def map_of_branches(x, y):
    def step(row, other):
        return torch.cond(row[0] > 0, lambda r, o: r + o[0], lambda r, o: r * o[1], (row, other))

    return map_rows(step, x, y)


def scanned(x, y):
    def step(carry, row):
        carry = (carry * 0.5 + row).tanh()
        return carry, carry.sum(0) * row

    return scan(step, y.clone(), x)


# ExecuTorch fixes the length of a map to that of the example.
@pytest.mark.parametrize(
    ("function", "dynamic"),
    [
        (branch, False),
        (branch, True),
        (nested_branches, True),
        (mapped, False),
        (map_of_branches, False),
        (scanned, False),
        (scanned, True),
    ],
)
def test_gives_pytorchs_answers_on_every_path(function, dynamic):
    x, y = torch.randn(5, 4), torch.randn(3, 4)
    shapes = (({0: Dim("rows", min=2, max=9)}, None),) if dynamic else None
    program = torch.export.export(Function(function), (x, y), dynamic_shapes=shapes)
    model = rushlight.load(to_edge(program).to_executorch().buffer)
    for rows in (5, 2, 9) if dynamic else (5,):
        x = torch.randn(rows, 4)
        for inputs in ((x, y), (-x, y), (x, -y), (-x, -y)):
            assert_matches(model(*inputs), program.module()(*inputs))
