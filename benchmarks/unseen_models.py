"""Ten models that no kernel was tuned on, with random weights and awkward sizes."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from benchmarks.model_parts import (
    Branches,
    Built,
    Residual,
    SelfAttention,
    SwapTimeAndChannels,
    feed_forward,
    with_statistics,
)


class _Gated(nn.Sequential):
    """Its input, scaled by what its layers make of it."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Shuffled(nn.Sequential):
    """Half of the channels go through its layers, and the halves are then interleaved."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, changed = x.chunk(2, 1)
        return torch.stack([kept, super().forward(changed)], 2).flatten(1, 2)


class _Pooled(nn.Module):
    """The mean and the deviation over time."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean = x.mean(2, keepdim=True)
        return torch.cat([mean[..., 0], (x - mean).square().mean(2).add(1e-5).sqrt()], 1)


def _unit(
    channels: int, width: int, kernel: Any, activation: nn.Module, **options: Any
) -> nn.Module:
    padding = [each // 2 for each in kernel] if isinstance(kernel, tuple) else kernel // 2
    convolution = nn.Conv2d(channels, width, kernel, padding=padding, bias=False, **options)  # type: ignore[arg-type]
    return nn.Sequential(convolution, nn.BatchNorm2d(width), activation)


def _efficientnet() -> Built:
    """Inverted bottlenecks with 5x5 windows, hard swish, and squeeze and excitation."""

    def block(channels: int, width: int, kernel: int, stride: int) -> nn.Module:
        wide = 3 * channels
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, channels // 4, 1), nn.ReLU()
        layers = (
            _unit(channels, wide, 1, nn.Hardswish()),
            _unit(wide, wide, kernel, nn.Hardswish(), stride=stride, groups=wide),
            _Gated(*squeeze, nn.Conv2d(channels // 4, wide, 1), nn.Sigmoid()),
            _unit(wide, width, 1, nn.Identity()),
        )
        return Residual(*layers) if channels == width else nn.Sequential(*layers)

    plan = (18, 26, 3, 2), (26, 44, 5, 2), (44, 44, 5, 1), (44, 88, 3, 2), (88, 88, 5, 1)
    body = _unit(3, 18, 3, nn.Hardswish(), stride=2), *(block(*each) for each in plan)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(88, 43)
    return with_statistics(nn.Sequential(*body, *head), torch.randn(1, 3, 190, 190))


def _shufflenet() -> Built:
    """Channel splits and shuffles around separable convolutions."""

    def separable(channels: int, width: int, stride: int) -> list[nn.Module]:
        along = _unit(channels, channels, 3, nn.Identity(), stride=stride, groups=channels)
        return [along, _unit(channels, width, 1, nn.ReLU())]

    layers = [_unit(3, 24, 3, nn.ReLU(), stride=2), nn.MaxPool2d(3, 2, 1)]
    for channels, width in pairwise((24, 116, 232)):
        half = width // 2
        layers += separable(channels, width, 2)
        layers += [
            _Shuffled(_unit(half, half, 1, nn.ReLU()), *separable(half, half, 1)) for _ in range(2)
        ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(232, 67)
    return with_statistics(nn.Sequential(*layers, *head), torch.randn(1, 3, 216, 168))


def _inception() -> Built:
    """Branches of 1x1, 5x5 and factored 7x7 windows, and of pooling."""

    def mixed(channels: int, n: int) -> nn.Module:
        def chain(*kernels: Any) -> nn.Module:
            widths = pairwise([channels] + [n] * len(kernels))
            units = (_unit(*pair, k, nn.ReLU()) for pair, k in zip(widths, kernels, strict=True))
            return nn.Sequential(*units)

        pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), chain(1))
        return Branches([chain(1), chain(1, 5), chain(1, (1, 7), (7, 1)), pooled])

    stem = _unit(3, 30, 3, nn.ReLU(), stride=2), _unit(30, 54, 3, nn.ReLU()), nn.MaxPool2d(3, 2)
    body = mixed(54, 34), nn.MaxPool2d(3, 2), mixed(136, 58)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(232, 21)
    return with_statistics(nn.Sequential(*stem, *body, *head), torch.randn(1, 3, 149, 149))


def _super_resolution() -> Built:
    """Residual convolutions at full size, and a pixel shuffle to three times that."""
    blocks = (
        Residual(
            nn.Conv2d(28, 28, 3, padding=1), nn.LeakyReLU(0.1), nn.Conv2d(28, 28, 3, padding=1)
        )
        for _ in range(2)
    )
    ends = nn.Conv2d(28, 27, 3, padding=1), nn.PixelShuffle(3)
    return nn.Sequential(nn.Conv2d(3, 28, 5, padding=2), *blocks, *ends), (
        torch.randn(1, 3, 90, 125),
    )


def _speaker_embedding() -> Built:
    """An x-vector: dilated convolutions over a filter bank, and statistics over time."""
    plan = (23, 250, 5, 1), (250, 250, 3, 2), (250, 250, 3, 3), (250, 750, 1, 1)
    layers = [
        layer
        for channels, width, kernel, step in plan
        for layer in (
            nn.Conv1d(channels, width, kernel, dilation=step),
            nn.ReLU(),
            nn.BatchNorm1d(width),
        )
    ]
    module = nn.Sequential(*layers, _Pooled(), nn.Linear(1500, 150))
    return with_statistics(module, torch.randn(1, 23, 203))


def _waveform_denoiser() -> Built:
    """Strided convolutions down from raw samples, and transposed ones back, with skips."""
    inner: nn.Module = nn.Identity()
    for channels, width in ((52, 104), (26, 52), (1, 26)):
        down = nn.Conv1d(channels, width, 8, 4, 2), nn.ReLU()
        gate = nn.Conv1d(width, 2 * width, 1), nn.GLU(1)
        inner = Residual(*down, inner, *gate, nn.ConvTranspose1d(width, channels, 8, 4, 2))
    return inner, (torch.randn(1, 1, 64 * 251),)


def _gated_decoder() -> Built:
    """A language model's layers on a short prompt: RMS norms, and gated feed-forward layers."""
    width, layers = 200, []
    for _ in range(3):
        gated = nn.Linear(width, 2 * 540, bias=False), nn.GLU(), nn.Linear(540, width, bias=False)
        layers += [
            Residual(nn.RMSNorm(width), SelfAttention(width, 5, causal=True)),
            Residual(nn.RMSNorm(width), *gated),
        ]
    module = nn.Sequential(nn.Embedding(3001, width), *layers, nn.Linear(width, 3001, bias=False))
    return module, (torch.randint(3001, (1, 23)),)


def _token_mixer() -> Built:
    """Text without attention: perceptrons across the tokens and across the channels in turn."""
    length, width, swap, layers = 93, 170, SwapTimeAndChannels(), []
    for _ in range(3):
        across = nn.Linear(length, 130), nn.GELU(), nn.Linear(130, length)
        layers += [
            Residual(nn.LayerNorm(width), swap, *across, swap),
            feed_forward(width, nn.GELU()),
        ]
    module = nn.Sequential(nn.Embedding(3001, width), *layers, nn.Linear(width, 9))
    return module, (torch.randint(3001, (1, length)),)


def _point_cloud() -> Built:
    """PointNet on a lidar's returns: one perceptron for every point, and the largest of each."""
    points = 1013
    layers = [
        layer
        for pair in pairwise((4, 50, 100, 500))
        for layer in (nn.Conv1d(*pair, 1), nn.BatchNorm1d(pair[1]), nn.ReLU())
    ]
    head = nn.Flatten(), nn.Linear(500, 250), nn.ReLU(), nn.Linear(250, 13)
    module = nn.Sequential(*layers, nn.MaxPool1d(points), *head)
    return with_statistics(module, torch.randn(1, 4, points))


def _eegnet() -> Built:
    """Twenty-two electrodes: long filters in time, then filters across the scalp."""
    in_time = _unit(1, 10, (1, 63), nn.Identity())
    across = (
        nn.Conv2d(10, 20, (22, 1), groups=10),
        nn.BatchNorm2d(20),
        nn.ELU(),
        nn.AvgPool2d((1, 4)),
    )
    separable = _unit(20, 20, (1, 15), nn.Identity(), groups=20), _unit(20, 20, 1, nn.ELU())
    head = nn.AvgPool2d((1, 8)), nn.Flatten(), nn.Linear(20 * 15, 4)
    module = nn.Sequential(in_time, *across, *separable, *head)
    return with_statistics(module, torch.randn(1, 1, 22, 501))


UNSEEN: dict[str, Callable[..., Built]] = {
    "efficientnet": _efficientnet,
    "shufflenet": _shufflenet,
    "inception": _inception,
    "super_resolution": _super_resolution,
    "speaker_embedding": _speaker_embedding,
    "waveform_denoiser": _waveform_denoiser,
    "gated_decoder": _gated_decoder,
    "token_mixer": _token_mixer,
    "point_cloud": _point_cloud,
    "eegnet": _eegnet,
}
