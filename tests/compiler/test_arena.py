"""Results that replace their operands, on any target."""

import pytest
import torch
from oracle import check, exported
from torch import nn

from rushlight.compiler.pipeline import compile_program
from rushlight.compiler.processors import host_target
from rushlight.formats.pte import ProgramFile


class Residuals(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Linear(3, 64), nn.Linear(64, 2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 64)) for _ in range(2)
        )

    def forward(self, x):
        x = self.enter(x)
        for block in self.blocks:
            x = x + block(x)
        return self.leave(x)


def test_a_residual_replaces_its_operand():
    rows = 840  # whole tiles of any height
    model, x = Residuals(), torch.randn(rows, 3)
    check(model, x)
    artifact = compile_program(ProgramFile(exported(model, x), "program"), host_target())
    assert artifact.methods["forward"].arena_bytes < 1.1 * rows * 64 * 4


@pytest.mark.parametrize("rows", [11, 13])
def test_a_row_that_is_computed_twice_gets_its_residual_once(rows):
    check(Residuals(), torch.randn(rows, 3))
