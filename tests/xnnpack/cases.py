"""Cases of two pictures, each [batch, 6, height, width]."""

import torch
from torch import nn
from torch.nn import functional as F
from xnnpack.support import Cases


def pictures(batch=2, height=9, width=8, dtype=torch.float32):
    return tuple(torch.randn(batch, 6, height, width).to(dtype) for _ in range(2))


class After(nn.Module):
    """A layer, then a function of its result and its input."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x), x)


def convolved(function):
    """The function's first operand is channels-last, and its second is not."""
    return After(nn.Conv2d(6, 6, 3, padding=1), function)


def common():
    """What both exporters delegate, whatever the batch, height and width."""
    unary = ["abs", "ceil", "cos", "exp", "floor", "neg", "sigmoid", "sin", "tanh", "relu"]
    binary = ["add", "sub", "mul", "maximum", "minimum"]
    return {
        **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in unary},
        **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in binary},
        "div": lambda x, y: x / (y.abs() + 1),
        "log": lambda x, y: (x.abs() + 1).log(),
        "sqrt": lambda x, y: x.abs().sqrt(),
        "rsqrt": lambda x, y: (x.abs() + 1).rsqrt(),
        "square": lambda x, y: x**2,
        "clamp": lambda x, y: x.clamp(-0.5, 0.25),
        "clamped sum": lambda x, y: F.relu6(x + y),
        "clamped difference": lambda x, y: F.hardtanh(x - y),
        "clamped product": lambda x, y: (x * y).relu(),
        "hardswish": lambda x, y: F.hardswish(x * 3),
        "leaky": lambda x, y: F.leaky_relu(x, 0.2),
        "prelu": nn.PReLU(6),
        "softmax": lambda x, y: x.softmax(-1),
        "permute": lambda x, y: x.permute(2, 0, 3, 1).exp().contiguous(),
        "pad": lambda x, y: F.pad(x, (1, 2, 0, 3), value=1.5),
        **{
            f"cat {n}": lambda x, y, n=n: torch.cat([x, y, -x, -y, x * y][:n], 1)
            for n in (2, 3, 4, 5)
        },
        "convolution": nn.Conv2d(6, 5, (3, 2), (2, 1), (1, 2), (1, 2)),
        "grouped": nn.Conv2d(6, 4, 3, groups=2, bias=False),
        "depthwise": nn.Conv2d(6, 6, 3, 2, 1, groups=6),
        "multiplied depthwise": nn.Conv2d(6, 12, (1, 3), groups=6),
        "transposed": nn.ConvTranspose2d(6, 4, (3, 2), 2, (1, 0), groups=2),
        "block": nn.Sequential(nn.Conv2d(6, 7, 1, bias=False), nn.BatchNorm2d(7), nn.ReLU6()),
        "residual": convolved(lambda h, x: (h + x).relu()),
        "max pool": lambda x, y: F.max_pool2d(x, (3, 2), (2, 1), 1),
        "clamped max pool": lambda x, y: F.max_pool2d(x, 2).relu(),
        "average pool": lambda x, y: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        "mean": lambda x, y: x.mean((2, 3), keepdim=True),
    }


def static():
    """What both exporters delegate when sizes are fixed."""
    return common() | {
        "elu": lambda x, y: F.elu(x, 0.7),
        "linear": nn.Linear(8, 5),
        "no bias": nn.Sequential(nn.Linear(8, 3, bias=False), nn.ReLU()),
        "bmm": lambda x, y: x.flatten(0, 1) @ y.flatten(0, 1).mT,
        "reshape": lambda x, y: x.exp().reshape(4, -1, 3).exp(),
        "slice": lambda x, y: x[:, 1:4, -5:],
        "ceil pool": lambda x, y: F.max_pool2d(x, 3, 2, ceil_mode=True),
        "dilated pool": lambda x, y: F.max_pool2d(x, 2, 1, 1, 2),
        "resize": lambda x, y: F.interpolate(x, (13, 5), mode="bilinear"),
        "aligned resize": lambda x, y: F.interpolate(
            x, (4, 11), mode="bilinear", align_corners=True
        ),
        "line": nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 4, 3, 2, 1), nn.BatchNorm1d(4)),
    }


def module(cases, dtype=torch.float32):
    return Cases(cases).to(dtype)
