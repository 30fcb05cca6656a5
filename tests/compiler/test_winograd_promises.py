"""Winograd's transforms keep each value to its windows, and stay away from exact results."""

import copy
import math
from functools import cache

import pytest
import torch
from oracle import TARGET_NAMES, assert_matches, exported
from parts import Layers
from torch import nn
from torch.nn import functional as F

import rushlight

BOUND = 1e-3
MAGNITUDES = [0, 1e-12, 1e-4, 30, 100, 300, 1e3, 1e4, 1e6, -1e9, 1e20, 1e35, math.inf, math.nan]


def winograd_count(model):
    return sum(each.startswith("winograd") for each in model.methods["forward"].kernels)


def changed(layer, change):
    with torch.no_grad():
        change(layer.weight)
    return layer


@cache
def convolutions():
    torch.manual_seed(0)
    pairs = [
        (nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(128, 128, 3)), (1, 128, 512)),
        (nn.Conv1d(192, 192, 7, stride=2), (1, 192, 401)),
        (nn.Conv2d(27, 37, 3, padding=1), (1, 27, 17, 22)),
        (nn.Conv2d(64, 64, 3, groups=2), (2, 64, 14, 18)),
        (nn.Conv2d(64, 64, 3, stride=2, padding=1), (1, 64, 31, 32)),
        # A value that fills every channel cancels in these filters, but its rounding does not.
        (changed(nn.Conv2d(32, 32, 3), lambda w: w.sub_(w.mean(1, keepdim=True))), (1, 32, 18, 18)),
        # As in PixelCNN, the window is smaller than the filter.
        (changed(nn.Conv2d(32, 32, 3), lambda w: w[..., 2].zero_()), (1, 32, 18, 18)),
    ]
    model, inputs = Layers(layer for layer, _ in pairs), [torch.randn(shape) for _, shape in pairs]
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # it would hide the errors of tiny sums
            parameter.data.zero_()
    return model, inputs, exported(model, *inputs)


def regions(x):
    """Masks of a tail, of one channel's tail, and of one element."""
    for start in (x.shape[-1] // 2, x.shape[-1] // 2 + 1):
        tail, channel, element = torch.zeros(3, *x.shape, dtype=torch.bool)
        tail[..., start:] = channel[:, 3, ..., start:] = True
        element[0, 5].view(-1)[element[0, 5].numel() // 3 + start] = True
        yield from (tail, channel, element)


def worst_error(ours, model, x):
    """As a share of what the products in each output's own window amount to."""
    squares = copy.deepcopy(model).double()
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = squares(x.double())
        for parameter in squares.parameters():
            parameter.square_()
        scale = squares(x.double().nan_to_num(0, 0, 0).square()).sqrt().amax(1, keepdim=True)
    finite = expected.isfinite()
    assert_matches(ours.masked_fill(finite, 0), expected.masked_fill(finite, 0).float())
    return ((ours - expected).abs() / (scale + 1e-300))[finite].max().item()


@pytest.mark.parametrize("target", TARGET_NAMES[:1] + TARGET_NAMES[-1:])
def test_no_value_disturbs_the_outputs_whose_windows_do_not_hold_it(target):
    model, inputs, program = convolutions()
    loaded = rushlight.load(program, target=target)
    assert winograd_count(loaded) >= len(model) - 1  # wide vectors leave the strided one direct
    for magnitude in MAGNITUDES:
        for masks in zip(*map(regions, inputs), strict=True):
            given = [x.masked_fill(mask, magnitude) for x, mask in zip(inputs, masks, strict=True)]
            errors = [worst_error(*each) for each in zip(loaded(*given), model, given, strict=True)]
            assert all(error < BOUND for error in errors), (magnitude, errors)


def test_an_outlier_from_an_earlier_layer_in_a_channel_of_small_units():
    torch.manual_seed(0)
    first, second = nn.Conv1d(64, 128, 1), nn.Conv1d(128, 128, 3)
    with torch.no_grad():  # One channel is always huge, and weighs next to nothing.
        first.bias[0], second.weight[:, 0] = 1e7, second.weight[:, 0] / 1e7
    model, x = nn.Sequential(first, nn.ReLU(), second), torch.randn(1, 64, 512)
    loaded = rushlight.load(exported(model, x))
    x[..., 301:] = 1e6
    assert winograd_count(loaded) == 1
    assert (loaded(x) - model(x))[..., :299].abs().max() < BOUND


def partial_convolution(count):
    seen = count.clamp(0, 1)
    return 288 / (count + 1e-8) * seen, seen


EXACT = {
    "equal": lambda s: s == 0,
    "full": lambda s: s != 288,
    "less": lambda s: s < 288,
    "greater": lambda s: s > 96,
    "unlike softplus": lambda s: torch.where(s >= 288, s, s.log1p()),
    "sign": lambda s: (s - 96).sign(),
    "bool": lambda s: (s - 288).bool(),
    "integer": lambda s: s.int(),
    "floor": lambda s: s.floor(),
    "round": lambda s: (s / 64).round(),
    "remainder": lambda s: s % 32,
    "reciprocal": lambda s: (s - 288).reciprocal(),
    "log": lambda s: (288 - s).log(),
    "rsqrt": lambda s: (288 - s).rsqrt(),
    "sqrt": lambda s: (288 - s).sqrt(),
    "power": lambda s: (288 - s) ** -1.5,
    "square": lambda s: 1 / (288 - s).square(),
    "where": lambda s: torch.where(s - 96 > 0, s + 1, -s),
    "threshold": lambda s: F.threshold(s, 96.0, 0.0),
    "partial": partial_convolution,
    "views": lambda s: s.permute(0, 2, 3, 1).reshape(-1, 8)[3:].flip(0) == 288,
    "joined": lambda s: F.pad(torch.cat([s, s.relu()], 1), (1, 2)) >= 288,
    "max_pool": lambda s: F.max_pool2d(s, 3, 1, 1).ceil(),
    "avg_pool": lambda s: 1 / F.avg_pool2d(288 - s, 2),
    "resized": lambda s: F.interpolate(s, scale_factor=2.0) == 288,
    "shared": lambda s: (s.relu() + 1, s.sum(1), s.relu() == 288),
    "scattered": lambda s: s.index_fill(2, torch.tensor([1, 4]), 7.0) == 288,
    "summed_up": lambda s: s.cumsum(-1).long(),
    "branch": lambda s: torch.cond(s[0, 0, 0, 0] > -1, torch.abs, torch.neg, (s,)) == 288,
}


class Counts(nn.Module):
    """Each use gets a convolution of its own, which counts the mask's ones."""

    def __init__(self, uses):
        super().__init__()
        self.uses = nn.ModuleList(uses) if isinstance(uses[0], nn.Module) else uses
        self.register_buffer("ones", torch.ones(32, 32, 3, 3))

    def forward(self, *masks):
        pairs = zip(self.uses, masks, strict=True)
        return [use(F.conv2d(mask, self.ones, padding=1)) for use, mask in pairs]


def holed_masks(count):
    mask = torch.ones(1, 32, 24, 24)
    mask[..., 5:14, 7:18] = 0
    return [mask.clone() for _ in range(count)]


def test_sums_that_reach_a_jump_or_a_pole_are_direct():
    model, masks = Counts(list(EXACT.values())), holed_masks(len(EXACT))
    loaded = rushlight.load(exported(model, *masks))
    assert winograd_count(loaded) == 0
    assert_matches(loaded(*masks), model(*masks))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.ones(32, 32, 3, 3))
        self.register_buffer("counts", torch.zeros(1, 32, 24, 24))

    def forward(self, mask):
        full = self.counts == 288
        self.counts.copy_(F.conv2d(mask, self.ones, padding=1))
        return full


def test_a_sum_that_the_next_call_compares_is_direct():
    model, (mask,) = Remembering(), holed_masks(1)
    loaded = rushlight.load(exported(model, mask))
    assert winograd_count(loaded) == 0
    for _ in range(2):
        assert_matches(loaded(mask), model(mask))


def test_a_window_of_zeros_sums_to_zero_wherever_it_goes():
    model, (mask,) = Counts([lambda s: s]), holed_masks(1)
    loaded = rushlight.load(exported(model, mask))
    assert winograd_count(loaded) == 1
    assert_matches(loaded(mask)[0] == 0, model(mask)[0] == 0)


class HandWrittenNorm(nn.Module):
    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        return (x - mean) / ((x * x).mean(1, keepdim=True) - mean * mean + 1e-5).sqrt()


def test_ordinary_layers_keep_the_transforms():
    names = "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Tanh"
    uses = [getattr(nn, name)() for name in f"{names} Softplus Sigmoid LogSigmoid".split()]
    uses += [nn.GELU("tanh"), nn.GLU(1), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Softmax(1)]
    uses += [nn.LogSoftmax(1), nn.GroupNorm(4, 32), nn.InstanceNorm2d(32), nn.LayerNorm(24)]
    uses += [nn.RMSNorm(24), nn.BatchNorm2d(32), nn.LocalResponseNorm(3), HandWrittenNorm()]
    loaded = rushlight.load(exported(Counts(uses), *holed_masks(len(uses))))
    assert winograd_count(loaded) == len(uses)


@pytest.mark.parametrize("scheme", ["int8-dynamic", "int4"])
def test_quantizing_a_later_layer_keeps_the_transforms(scheme):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GELU(), nn.Linear(32, 32))
    program = exported(model, torch.randn(1, 32, 32, 32), quantize=scheme)
    assert winograd_count(rushlight.load(program)) == 1
