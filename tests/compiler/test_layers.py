"""Each kernel against PyTorch, on odd sizes and on every target that this processor runs."""

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGET_NAMES, check
from parts import with_statistics
from torch import nn, randn
from torch.export import Dim


class Side(nn.Module):
    """Several layers side by side, so that one export serves them all."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def convolutions(channels):
    return Side(
        nn.Conv2d(channels, 19, 1),
        nn.Conv2d(channels, 32, 3, padding=1, bias=False),
        nn.Conv2d(channels, 7, (3, 2), stride=(2, 3), padding=(2, 0)),
        nn.Conv2d(channels, 1, 3, dilation=2, padding=2),
        nn.Conv2d(channels, 9, 3, groups=3, padding=1),
        nn.Conv2d(channels, channels, 3, groups=channels, padding=1),
        nn.Conv2d(channels, channels, 5, groups=channels, stride=2, padding=2),
        nn.Conv2d(channels, channels, 2, groups=channels, dilation=3),
        nn.Conv2d(channels, 2 * channels, 3, groups=channels),
        nn.Conv2d(channels, 8, 2, padding="same"),
        nn.ConvTranspose2d(channels, 5, 2, stride=2),
        nn.ConvTranspose2d(channels, 6, 3, stride=2, padding=1, output_padding=1, groups=3),
        nn.ConvTranspose2d(channels, 4, 3, padding=1, dilation=2),
        nn.ConvTranspose2d(channels, 4, 3, stride=3, dilation=2),
    )


@pytest.mark.parametrize("channels", [3, 21])
def test_convolutions(channels):
    check(convolutions(channels), randn(2, channels, 11, 13), targets=TARGET_NAMES)


def test_convolutions_with_a_dynamic_batch_and_size():
    axes = {0: Dim("n", min=1, max=3), 2: Dim.DYNAMIC(min=8, max=20), 3: Dim.DYNAMIC(min=8, max=20)}
    others = [(randn(1, 9, 8, 20),), (randn(3, 9, 19, 9),)]
    check(convolutions(9), randn(2, 9, 11, 13), dynamic=[axes], also=others)


def test_convolutions_in_one_and_three_dimensions():
    audio = Side(nn.Conv1d(6, 17, 5, stride=2, padding=2), nn.Conv1d(6, 6, 15, groups=6, padding=7))
    check(audio, randn(1, 6, 41))
    check(nn.Conv3d(2, 3, 3, padding=1), randn(1, 2, 4, 5, 6))


def test_pooling():
    pools = Side(
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True, return_indices=True),
        nn.MaxPool2d(3, 1, 1, dilation=2, return_indices=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.AdaptiveAvgPool2d(1),
    )
    x = randn(2, 5, 11, 9)
    check(pools, x, also=[(x.where(x < 2, torch.nan),), (x.round(),)])
    check(nn.Sequential(nn.Conv2d(5, 21, 1), pools), x, targets=TARGET_NAMES)


@pytest.mark.parametrize("rows", [1, 7, 50])
def test_linear_layers(rows):
    layers = Side(*(nn.Linear(37, columns) for columns in (1, 3, 16, 24, 67, 300)))
    check(layers, randn(rows, 37), targets=TARGET_NAMES)


def test_products_of_inputs():
    def products(a, b, c):
        return a @ b, a @ c, b.mT @ a.mT, (a.double() @ c.double()), (a * 4).int() @ (c * 4).int()

    rows, depth = Dim("rows", min=1, max=40), Dim("depth", min=1, max=40)
    shapes = [{1: rows, 2: depth}, {1: depth, 2: Dim("columns", min=1, max=40)}, {0: depth}]
    sizes = [(9, 5, 33), (1, 1, 1), (40, 40, 17), (6, 3, 16)]
    first, *others = [(randn(3, m, k), randn(3, k, n), randn(k, 11)) for m, k, n in sizes]
    check(products, *first)
    check(products, *first, dynamic=shapes, also=others, targets=TARGET_NAMES)


def test_norms_and_softmax():
    layers = Side(
        nn.LayerNorm(37),
        nn.LayerNorm((5, 37), elementwise_affine=False),
        nn.RMSNorm(37),
        nn.GroupNorm(2, 6),
        with_statistics(nn.BatchNorm2d(6)),
        *(kind(dim) for kind in (nn.Softmax, nn.LogSoftmax) for dim in (0, 1, 3)),
    )
    check(layers, randn(2, 6, 5, 37) * 5 + 3, targets=TARGET_NAMES)
    check(nn.Sequential(nn.Conv2d(4, 6, 1), layers), randn(2, 4, 5, 37))


def attentions(q, k, v, keep):
    eager = (q @ k.mT / 3).tanh() * 5 + torch.where(keep, 0, -1e4)
    return (
        F.scaled_dot_product_attention(q, k, v),
        F.scaled_dot_product_attention(q, k, v, is_causal=True),
        F.scaled_dot_product_attention(q, k, v, attn_mask=keep),
        eager.softmax(-1) @ v,
    )


def attention_inputs(queries, keys, width=10):
    keep = torch.rand(2, 1, queries, keys) > 0.3
    keep[0, 0, 0] = False
    keep[1, 0, -1, : keys - 1] = False
    return randn(2, 3, queries, width), randn(2, 3, keys, width), randn(2, 3, keys, 20), keep


@pytest.mark.parametrize("sizes", [(1, 9), (13, 16, 16), (70, 531)])
def test_attention_is_one_kernel(sizes):
    model = check(attentions, *attention_inputs(*sizes), targets=TARGET_NAMES)
    assert sum(name.startswith("attention") for name in model.methods["forward"].kernels) == 4


def test_attention_with_dynamic_lengths():
    queries, keys = Dim("queries", min=1, max=64), Dim("keys", min=1, max=600)
    shapes = [{2: queries}, {2: keys}, {2: keys}, {2: queries, 3: keys}]
    others = [attention_inputs(*sizes) for sizes in ((1, 1), (64, 256), (5, 257), (2, 600))]
    model = check(attentions, *attention_inputs(7, 12), dynamic=shapes, also=others)
    assert sum(name.startswith("attention") for name in model.methods["forward"].kernels) == 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 24, 1), with_statistics(nn.BatchNorm2d(24))
        self.second = nn.Conv2d(24, 8, 1)

    def forward(self, x):
        return F.gelu(self.second(F.silu(self.norm(self.first(x)))) + x)


def test_pointwise_work_joins_the_matmul_before_it():
    kernels = check(Block(), randn(1, 8, 5, 5)).methods["forward"].kernels
    assert [name.partition("_")[0] for name in kernels] == ["matmul", "matmul"]


@pytest.mark.parametrize(
    "name", ["canonicalise", "recognise_attention", "inline_pointwise", "fuse_epilogues"]
)
def test_an_optimisation_can_be_switched_off(name, monkeypatch):
    def both(x, q):
        return F.conv2d(x, x[:, :, :2, :2]).relu(), (q @ q.mT).softmax(-1) @ q, x.cos().exp()

    inputs = randn(3, 4, 5, 5), randn(2, 9, 8)
    usual = check(both, *inputs).methods["forward"].kernels
    monkeypatch.setenv("RUSHLIGHT_SKIP", name)
    assert check(both, *inputs).methods["forward"].kernels != usual
