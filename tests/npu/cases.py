"""Seeded cases for every rule: a layer or a function, then the shapes of its inputs."""

import random

import torch
import torch.nn.functional as F
from parts import with_statistics
from torch import nn


class Shifted(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x + self.shift


class Matmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def single_operators(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    r = pick.randint
    n, c, h, w = picture = (r(1, 2), 2 * r(1, 3), r(7, 10), r(7, 10))
    sequence, matrix = (n, c, w), (h, w)

    def pair(low, high):
        return r(low, high), r(low, high)

    def window():
        return {"stride": pair(1, 3), "padding": pair(0, 2), "dilation": pair(1, 2)}

    def either():
        return pick.random() < 0.5

    step, size, order = r(1, 3), pair(3, 20), pick.sample(range(4), 4)
    amounts, axis = [r(-2, 3) for _ in range(6)], r(-4, 3)
    amounts[4:] = pair(0, 2)
    return {
        "conv2d": (nn.Conv2d(c, r(1, 6), pair(1, 3), bias=either(), **window()), picture),
        "conv2d same": (nn.Conv2d(c, 3, pair(2, 4), padding="same"), picture),
        "grouped": (nn.Conv2d(2 * c, 4, 3, groups=2, **window()), (n, 2 * c, h, w)),
        "depthwise": (nn.Conv2d(c, c * r(1, 2), pair(1, 3), groups=c, **window()), picture),
        "conv1d": (nn.Conv1d(c, 5, r(1, 3), r(1, 3), r(0, 2), r(1, 2)), sequence),
        "depthwise 1d": (nn.Conv1d(c, c, 3, r(1, 2), 1, groups=c), sequence),
        "transposed": (nn.ConvTranspose2d(c, 3, pair(1, 4), pair(1, 3), pair(0, 2)), picture),
        "transposed 2x": (nn.ConvTranspose2d(c, 3, 4, 2, 1, bias=False), picture),
        "transposed longer": (nn.ConvTranspose2d(c, 3, r(1, 3), 2, r(0, 1), 1), picture),
        "transposed 1d": (nn.ConvTranspose1d(c, 3, r(2, 4), r(1, 2), r(0, 1)), sequence),
        "conv relu": (nn.Sequential(nn.Conv2d(c, 4, 1), nn.ReLU()), picture),
        "conv relu6": (nn.Sequential(nn.Conv2d(c, 4, 1), nn.ReLU6()), picture),
        "conv hardtanh": (nn.Sequential(nn.Conv2d(c, 4, 1), nn.Hardtanh(0.25, 0.5)), picture),
        "conv norm": (
            nn.Sequential(nn.Conv2d(c, 4, 1), with_statistics(nn.BatchNorm2d(4))),
            picture,
        ),
        "batch norm": (with_statistics(nn.BatchNorm2d(c)), picture),
        "batch norm 1d": (with_statistics(nn.BatchNorm1d(w)), matrix),
        "linear": (nn.Linear(w, r(1, 9), bias=either()), matrix),
        "linear 3d": (nn.Linear(w, 4), sequence),
        "linear 1d": (nn.Linear(w, 4), (w,)),
        "product": (Matmul(w, 3), matrix),
        "bmm": (torch.bmm, sequence, (n, w, h)),
        "max pool": (nn.MaxPool2d(pair(2, 3), pair(1, 3), pair(0, 1), 1, False, either()), picture),
        "max pool 1d": (nn.MaxPool1d(r(2, 3), r(1, 2), r(0, 1)), sequence),
        "max pool unbatched": (nn.MaxPool2d(2), (c, h, w)),
        "average pool": (nn.AvgPool2d(pair(2, 3), pair(1, 3), pair(0, 1)), picture),
        "average pool edges": (nn.AvgPool2d(3, 1, 1, count_include_pad=False), picture),
        "average pool 1d": (nn.AvgPool1d(r(2, 3)), sequence),
        "adaptive pool": (nn.AdaptiveAvgPool2d((2, 3)), (n, c, 2 * r(1, 4), 3 * r(1, 3))),
        "global pool": (nn.AdaptiveAvgPool2d(1), picture),
        "mean": (lambda x: x.mean(order[:2], keepdim=step > 1), picture),
        "mean of all": (lambda x: x.mean(), matrix),
        "add": (torch.add, picture, picture),
        "add broadcast": (torch.add, (c, 1, 1), picture),
        "add constant": (Shifted(c, 1, 1), picture),
        "add number": (lambda x: x + 1.7, matrix),
        "sub": (torch.sub, picture, (w,)),
        "mul": (torch.mul, picture, (n, c, 1, 1)),
        "mul number": (lambda x: x * -0.3, matrix),
        "div number": (lambda x: x / 6, matrix),
        "neg": (torch.neg, matrix),
        "abs": (torch.abs, matrix),
        "cat": (lambda x, y: torch.cat([x, y, x], axis), picture, picture),
        "stack": (lambda x, y: torch.stack([x, y], 1), matrix, matrix),
        "pad": (lambda x: F.pad(x, amounts), picture),
        "pad value": (lambda x: F.pad(x, (1, 2), value=11.0), sequence),
        "slice": (lambda x: x[:, 1:, -5:, :-1], picture),
        "strided slice": (lambda x: x[:, :, 1::2, ::step], picture),
        "select": (lambda x: x[:, -1], picture),
        "split": (lambda x: x.chunk(2, 1)[1], picture),
        "reshape": (lambda x: x.reshape(c, -1).unsqueeze(1), picture),
        "transpose": (lambda x: x.permute(order), picture),
        "transpose and flatten": (lambda x: x.permute(order).flatten(1), picture),
        "nearest": (lambda x: F.interpolate(x, size), picture),
        "nearest 2x": (nn.Upsample(scale_factor=2), picture),
        "bilinear": (nn.Upsample(scale_factor=2 ** r(1, 2), mode="bilinear"), picture),
        "bilinear corners": (nn.UpsamplingBilinear2d((2 * h - 1, 4 * w - 3)), picture),
        "softmax": (nn.Softmax(axis), picture),
        "relu": (nn.ReLU(), picture),
        "relu6": (nn.ReLU6(), picture),
        "hardtanh": (nn.Hardtanh(), picture),
        "clamp": (lambda x: x.clamp(-0.3, 2.5), picture),
        "clamp above": (lambda x: x.clamp(max=0.7), picture),
        "leaky relu": (nn.LeakyReLU(pick.random()), picture),
        "sigmoid": (nn.Sigmoid(), picture),
        "tanh": (nn.Tanh(), picture),
        "hardswish": (nn.Hardswish(), picture),
        "hardsigmoid": (nn.Hardsigmoid(), picture),
        "gelu": (nn.GELU(pick.choice(["none", "tanh"])), picture),
        "elu": (nn.ELU(), picture),
    }


def float_only():
    picture = (1, 3, 5, 6)
    return {
        "div": (lambda x, y: x / (y.abs() + 1), picture, picture),
        "alpha": (lambda x, y: torch.sub(x, y, alpha=3), (6,), picture),
        "log softmax": (nn.LogSoftmax(1), picture),
        "silu": (nn.SiLU(), picture),
        "bilinear any": (lambda x: F.interpolate(x, (7, 11), mode="bilinear"), picture),
        "scalar": (lambda x: x, ()),
        "identity": (nn.Identity(), picture),
    }


class RandomGraph(nn.Module):
    """Layers that need a layout, among operators that change it or do not care."""

    def __init__(self, seed, length=10):
        super().__init__()
        self.pick, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        torch.manual_seed(seed)
        self.shape = tuple(self.pick.choice([1, 2, 3, 4]) for _ in range(4))
        values = [torch.zeros(self.shape)]
        while len(self.steps) < length:
            first, second = self.pick.choice([-1, -1, 0]), self.pick.randrange(len(values))
            step = self._step(values[first], values[second])
            if step is not None and (value := step(values[first], values[second])).numel() < 2000:
                self.steps.append((step, first, second))
                values.append(value)

    def _step(self, x, y):
        pick, rank = self.pick, x.dim()
        axis, order = pick.randrange(rank), pick.sample(range(rank), rank)
        sizes = [1] * pick.randint(2, 4)
        for size in x.shape:
            sizes[pick.randrange(len(sizes))] *= size
        spatial = {3: nn.Conv1d, 4: nn.Conv2d}.get(rank)
        layer = nn.Linear(x.shape[-1], pick.randint(1, 4))
        if spatial and pick.random() < 0.7:
            layer = spatial(x.shape[1], pick.randint(1, 4), 3, padding=1)
        self.layers.append(layer)
        fits = rank == y.dim() and all(
            a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True)
        )
        return pick.choice(
            [
                *[lambda x, y: layer(x)] * 4,
                *[(lambda x, y: x - y) if fits else None] * 2,
                (lambda x, y: torch.cat([x, y], axis)) if x.shape == y.shape else None,
                lambda x, y: x.permute(order),
                lambda x, y: x.reshape(sizes),
                lambda x, y: x.flatten(1),
                lambda x, y: x.relu(),
                lambda x, y: x.mean(axis, keepdim=True),
                lambda x, y: x.narrow(axis, x.shape[axis] // 2, (x.shape[axis] + 1) // 2),
                lambda x, y: F.pad(x, (1, 0, 0, 1)),
                lambda x, y: x.softmax(axis),
            ]
        )

    def forward(self, x):
        values = [x]
        for step, first, second in self.steps:
            values.append(step(values[first], values[second]))
        return tuple(values[1:])
