"""Layers that a thread computes together, a row tile at a time."""

import pytest
import torch
from oracle import assert_matches, exported
from torch import nn
from torch.export import Dim

import rushlight


class Bottleneck(nn.Sequential):
    def __init__(self, channels, wide, size, stride):
        depthwise = nn.Conv2d(wide, wide, size, stride, size // 2, groups=wide)
        layers = nn.Conv2d(channels, wide, 1), nn.SiLU(), depthwise, nn.ReLU6()
        super().__init__(*layers, nn.Conv2d(wide, channels, 1))
        self.stride = stride

    def forward(self, x):
        return super().forward(x) + x if self.stride == 1 else super().forward(x)


@pytest.mark.parametrize("shape", [(1, 3, 131, 101), (9, 3, 47, 45)])
def test_bottlenecks_never_store_their_wide_tensors(monkeypatch, shape):
    torch.manual_seed(0)
    blocks = Bottleneck(10, 60, 3, 1), Bottleneck(10, 171, 5, 2)
    model, x = nn.Sequential(nn.Conv2d(3, 10, 3, padding=1), *blocks), torch.randn(shape)
    program = exported(model, x)
    for threads in (1, 2, 7):
        fused = rushlight.load(program, threads=threads).methods["forward"]
        assert_matches(fused(x), model(x))
    assert sum("+depthwise" in each for each in fused.kernels) == 2
    monkeypatch.setenv("RUSHLIGHT_SKIP", "fuse_depth_first")
    assert (
        fused._entry.arena_bytes * 2 < rushlight.load(program).methods["forward"]._entry.arena_bytes
    )


@pytest.mark.parametrize("scheme", ["int8-dynamic", "int4"])
def test_a_norm_and_the_quantization_after_it_are_one_kernel(monkeypatch, scheme):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.RMSNorm(96), nn.Linear(96, 40)), {1: Dim("rows", min=1, max=300)}
    program = exported(model, torch.randn(1, 5, 96), dynamic=(rows,), quantize=scheme)
    fused = rushlight.load(program, threads=2)
    assert len(fused.methods["forward"].kernels) == 2
    monkeypatch.setenv("RUSHLIGHT_SKIP", "fuse_rows")
    apart = rushlight.load(program)
    for x in (torch.randn(1, count, 96) for count in (1, 22, 300)):
        assert_matches(fused(x), apart(x), 1e-6)
