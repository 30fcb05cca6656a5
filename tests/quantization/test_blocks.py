"""Layers inside `torch.no_grad` and its kin."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from exir.support import Lambda
from quantization.support import decibels
from torch import nn

import rushlight

WITHOUT_AUTOCAST = partial(torch.autocast, "cpu", enabled=False)
BLOCKS = {
    "no_grad": [torch.no_grad],
    "inference_mode": [torch.inference_mode],
    "autocast off": [WITHOUT_AUTOCAST],
    "autocast for a GPU": [partial(torch.autocast, "cuda")],
    "nested": [torch.no_grad, WITHOUT_AUTOCAST, torch.enable_grad, WITHOUT_AUTOCAST],
}


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)

    @torch.no_grad()
    def forward(self, x):
        return self.norm(self.layer(x)).relu_()


def layers(*names):
    return {name: nn.Linear(32, 32) for name in names}


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize(
    ("blocks", "scheme"),
    [*((name, "int8") for name in BLOCKS), ("nested", "int8-dynamic"), ("nested", "int4")],
)
def test_layers_in_blocks_are_quantized_as_those_outside(blocks, scheme):
    def forward(m, x):
        x = m.frozen(x)
        with ExitStack() as stack:
            for block in BLOCKS[blocks]:
                stack.enter_context(block())
                x, rows = m.inner(x) + x, x.shape[0]
            y = m.kept(x)
        return x.view(rows, 4, 8) + y.view(rows, 4, 8)

    model, x = (
        Lambda(forward, frozen=Frozen(), **layers("inner", "kept")).eval(),
        torch.randn(9, 32),
    )
    shapes = (({0: torch.export.Dim("rows", max=9)},),)
    program = rushlight.export(model, (x,), None, shapes, scheme, [x], keep_float=["kept"])
    assert list(program.quantization.quantized) == ["frozen.layer", "inner"]
    assert list(program.quantization.in_float) == ["kept"]
    least = 18 if scheme == "int4" else 30
    assert decibels(rushlight.load(program.buffer)(x[:5]), model(x[:5])) > least


def test_a_block_may_change_state_and_hold_a_branch():
    def forward(m, x):
        with torch.enable_grad():
            m.total.add_(m.layer(x).detach())
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.total * 1,))

    model, x = Lambda(forward, total=torch.zeros(4, 32), **layers("layer")), torch.randn(4, 32)
    with torch.no_grad():
        program = rushlight.export(model, (x,), quantize="int8-dynamic")
    assert program.quantization.quantized == {"layer": "int8"}
    loaded = rushlight.load(program.buffer)
    for given in (x, x, -x):
        assert decibels(loaded(given), model(given)) > 30


def test_only_layers_that_autocast_narrows_stay_in_float():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = m.narrow(x)
            with WITHOUT_AUTOCAST():
                return m.wide(x.float())

    model, x = Lambda(forward, **layers("narrow", "wide")), torch.randn(4, 32)
    program = rushlight.export(model, (x,), quantize="int8-dynamic")
    assert program.quantization.quantized == {"wide": "int8"}
    assert "autocast" in program.quantization.in_float["narrow"]
    assert decibels(rushlight.load(program.buffer)(x), model(x)) > 30
