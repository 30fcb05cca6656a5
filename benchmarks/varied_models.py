"""Ten models across vision, audio, text and sensor data, of awkward sizes and random weights."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from benchmarks.model_parts import (
    Branches,
    Built,
    OneOutput,
    Residual,
    SelfAttention,
    SwapTimeAndChannels,
    feed_forward,
    with_statistics,
)


class _LastState(nn.GRU):
    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x)[0][:, -1]


def _squeezenet() -> Built:
    """Fire modules at three quarters of their width, and pooling that rounds up."""

    def fire(channels: int, width: int) -> nn.Module:
        squeezed = width // 8
        branches = Branches(nn.Conv2d(squeezed, width // 2, k, padding=k // 2) for k in (1, 3))
        return nn.Sequential(nn.Conv2d(channels, squeezed, 1), nn.ReLU(), branches, nn.ReLU())

    layers: list[nn.Module] = [nn.Conv2d(3, 48, 3, stride=2), nn.ReLU()]
    for widths in ((48, 96, 96), (96, 192, 192), (192, 288, 288, 384)):
        layers += [nn.MaxPool2d(3, 2, ceil_mode=True), *(fire(*pair) for pair in pairwise(widths))]
    layers += [nn.Conv2d(384, 365, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    module = nn.Sequential(*layers)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):  # With no norms, the default would let the signal die.
            nn.init.kaiming_normal_(layer.weight)
    return module, (torch.randn(1, 3, 227, 227),)


def _regnet() -> Built:
    """Grouped convolutions, with squeeze and excitation."""
    from transformers import RegNetConfig, RegNetForImageClassification

    config = RegNetConfig(hidden_sizes=[24, 56, 152, 368], depths=[1, 1, 2, 3], groups_width=8)
    config.num_labels = 101
    module = OneOutput(RegNetForImageClassification(config), "logits")
    return with_statistics(module, torch.randn(1, 3, 200, 200))


def _convnext() -> Built:
    """Depthwise 7x7 convolutions, and norms across channels."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320], depths=[1, 1, 3, 1], layer_scale_init_value=1.0
    )
    config.num_labels = 37
    module = OneOutput(ConvNextForImageClassification(config), "logits")
    return module, (torch.randn(1, 3, 176, 208),)


def _detector() -> Built:
    """In YOLO's manner: partial stages, SiLU, and a coarse map joined to a finer one."""

    def unit(channels: int, width: int, kernel: int = 1, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.SiLU())

    def stage(channels: int, width: int) -> nn.Module:
        half = width // 2
        deep = nn.Sequential(unit(width, half), Residual(unit(half, half), unit(half, half, 3)))
        branches = Branches([deep, unit(width, half)])
        return nn.Sequential(unit(channels, width, 3, 2), branches, unit(width, width))

    coarse = nn.Sequential(stage(84, 168), unit(168, 84), nn.Upsample(scale_factor=2))
    body = unit(3, 12, 3, 2), stage(12, 20), stage(20, 42), stage(42, 84)
    head = Branches([nn.Identity(), coarse]), unit(168, 84, 3), nn.Conv2d(84, 75, 1)
    return with_statistics(nn.Sequential(*body, *head), torch.randn(1, 3, 224, 352))


def _matchboxnet() -> Built:
    """Speech commands, by separable convolutions that are long in time."""

    def separable(channels: int, width: int, kernel: int, **options: int) -> nn.Module:
        padding = options.get("dilation", 1) * (kernel // 2)
        along = nn.Conv1d(channels, channels, kernel, padding=padding, groups=channels, **options)  # type: ignore[arg-type]
        return nn.Sequential(along, nn.Conv1d(channels, width, 1), nn.BatchNorm1d(width), nn.ReLU())

    blocks = (Residual(separable(77, 77, k), separable(77, 77, k)) for k in (13, 15, 17))
    ends = separable(77, 130, 29, dilation=2), nn.Conv1d(130, 35, 1)
    return with_statistics(
        nn.Sequential(separable(40, 77, 11, stride=2), *blocks, *ends), torch.randn(1, 40, 301)
    )


def _conformer() -> Built:
    """Speech recognition, by attention and convolution in turn."""
    width, swap = 144, SwapTimeAndChannels()

    def block() -> nn.Module:
        gate = nn.Conv1d(width, 2 * width, 1), nn.GLU(1)
        along = nn.Conv1d(width, width, 31, padding=15, groups=width), nn.BatchNorm1d(width)
        mix = nn.SiLU(), nn.Conv1d(width, width, 1)
        return nn.Sequential(
            feed_forward(width, nn.SiLU()),
            Residual(nn.LayerNorm(width), SelfAttention(width, 4)),
            Residual(nn.LayerNorm(width), swap, *gate, *along, *mix, swap),
            feed_forward(width, nn.SiLU()),
            nn.LayerNorm(width),
        )

    front = nn.Conv1d(80, width, 3, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU(), swap
    module = nn.Sequential(*front, block(), block(), block(), nn.Linear(width, 29))
    return with_statistics(module, torch.randn(1, 80, 601))


def _causal_text() -> Built:
    """A text tower in CLIP's manner, with heads 26 wide."""
    width, layers = 312, []
    for _ in range(4):
        layers += [
            Residual(nn.LayerNorm(width), SelfAttention(width, 12, causal=True)),
            feed_forward(width, nn.GELU()),
        ]
    module = nn.Sequential(nn.Embedding(5003, width), *layers, nn.LayerNorm(width))
    return module, (torch.randint(5003, (1, 77)),)


def _text_cnn() -> Built:
    """A sentence classifier: the strongest response to phrases of three lengths."""
    length = 57
    phrases = Branches(
        nn.Sequential(nn.Conv1d(300, 100, k), nn.ReLU(), nn.MaxPool1d(length - k + 1))
        for k in (3, 4, 5)
    )
    words = nn.Embedding(5003, 300), SwapTimeAndChannels()
    module = nn.Sequential(*words, phrases, nn.Flatten(), nn.Linear(300, 6))
    return module, (torch.randint(5003, (1, length)),)


def _temporal_convolutions() -> Built:
    """Twelve leads of an electrocardiogram, through dilated causal convolutions."""

    def causal(dilation: int) -> nn.Module:
        past = nn.ConstantPad1d((4 * dilation, 0), 0.0)
        convolution = nn.Conv1d(45, 45, 5, dilation=dilation)
        return nn.Sequential(past, convolution, nn.BatchNorm1d(45), nn.ReLU())

    blocks = (Residual(causal(step), causal(step)) for step in (1, 2, 4, 8))
    module = nn.Sequential(nn.Conv1d(12, 45, 1), *blocks, nn.Conv1d(45, 5, 1))
    return with_statistics(module, torch.randn(1, 12, 250))


def _activity_gru() -> Built:
    """Nine inertial channels, through convolutions and a recurrent layer."""
    layers = [
        layer
        for pair in pairwise((9, 30, 50, 70))
        for layer in (nn.Conv1d(*pair, 5, stride=2), nn.BatchNorm1d(pair[1]), nn.ReLU())
    ]
    recurrent = SwapTimeAndChannels(), _LastState(70, 90, batch_first=True)
    module = nn.Sequential(*layers, *recurrent, nn.Linear(90, 18))
    return with_statistics(module, torch.randn(1, 9, 151))


VARIED: dict[str, Callable[..., Built]] = {
    "squeezenet": _squeezenet,
    "regnet": _regnet,
    "convnext": _convnext,
    "detector": _detector,
    "matchboxnet": _matchboxnet,
    "conformer": _conformer,
    "causal_text": _causal_text,
    "text_cnn": _text_cnn,
    "ecg_tcn": _temporal_convolutions,
    "activity_gru": _activity_gru,
}
