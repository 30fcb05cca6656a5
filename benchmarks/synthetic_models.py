"""Models that each ask one question: about small work, about large work, or about depth."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.model_parts import Built, Residual, SelfAttention, feed_forward


def _perceptron(rows: int, width: int, depth: int) -> Built:
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*layers), (torch.randn(rows, width),)


def _matmul(rows: int, depth: int, columns: int) -> Built:
    return nn.Linear(depth, columns, bias=False), (torch.randn(rows, depth),)


def _transformer(depth: int) -> Built:
    blocks = (
        nn.Sequential(
            Residual(nn.LayerNorm(192), SelfAttention(192, 6)), feed_forward(192, nn.GELU())
        )
        for _ in range(depth)
    )
    return nn.Sequential(*blocks), (torch.randn(1, 64, 192),)


def _convolutions(depth: int) -> Built:
    blocks = (
        Residual(nn.Conv2d(96, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU())
        for _ in range(depth)
    )
    return nn.Sequential(*blocks), (torch.randn(1, 96, 28, 28),)


Makers = dict[str, Callable[..., Built]]

SMALL: Makers = {"trivial": lambda: (nn.ReLU(), (torch.randn(2, 4),))} | {
    f"mlp_{rows}x{width}x{depth}": partial(_perceptron, rows, width, depth)
    for rows, width, depth in (
        *((1, 64, 3), (1, 256, 1), (1, 256, 3), (1, 512, 1), (1, 1024, 1)),
        *((16, 64, 3), (16, 128, 3), (64, 64, 6)),
    )
}
MATMULS: Makers = {
    "matmul_" + "x".join(map(str, sizes)): partial(_matmul, *sizes)
    for sizes in ((512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (197, 3072, 768))
}
DEEPER = {"transformer_4": "transformer_40", "convolutions_10": "convolutions_100"}
"""Each model, and the same at ten times the depth."""
DEPTHS: Makers = {f"transformer_{n}": partial(_transformer, n) for n in (4, 40)} | {
    f"convolutions_{n}": partial(_convolutions, n) for n in (10, 100)
}
