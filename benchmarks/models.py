"""The benchmark models: seeded, batch 1, each returning one tensor."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

Built = tuple[nn.Module, tuple[torch.Tensor, ...]]


class _OneOutput(nn.Module):
    """A transformers model that returns one field of its output."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model = model
        self.field = field

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model(x), self.field)


class _TextEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def _with_statistics(module: nn.Module, x: torch.Tensor) -> Built:
    """Give batch norms real statistics, so that random weights keep activations alive."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(8, *x.shape[1:]))
    return module, (x,)


def _keyword_spotter() -> Built:
    convolutions = [nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1))]
    for _ in range(4):
        convolutions += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)]
    body = [layer for conv in convolutions for layer in (conv, nn.BatchNorm2d(64), nn.ReLU())]
    module = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12))
    return _with_statistics(module, torch.randn(1, 1, 49, 10))


def _autoencoder() -> Built:
    widths = [640, *[128] * 4, 8, *[128] * 4, 640]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), (torch.randn(1, 640),)


def _mobilenet_v2() -> Built:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(tf_padding=False)
    config.num_labels = 1000
    model = MobileNetV2ForImageClassification(config)
    return _with_statistics(_OneOutput(model, "logits"), torch.randn(1, 3, 224, 224))


def _resnet50() -> Built:
    from transformers import AutoModelForImageClassification

    x = torch.randn(1, 3, 224, 224)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return _OneOutput(model, "logits"), (x,)


def _minilm() -> Built:
    from transformers import AutoModel

    ids = torch.randint(1000, 30000, (1, 128))
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return _TextEncoder(model), (ids, torch.ones_like(ids))


def _whisper_encoder() -> Built:
    from transformers import AutoModel

    x = torch.randn(1, 80, 3000)
    model = AutoModel.from_pretrained("openai/whisper-tiny")
    return _OneOutput(model.encoder, "last_hidden_state"), (x,)


MODELS: dict[str, Callable[[], Built]] = {
    "keyword_spotter": _keyword_spotter,
    "autoencoder": _autoencoder,
    "mobilenet_v2": _mobilenet_v2,
    "resnet50": _resnet50,
    "minilm": _minilm,
    "whisper_encoder": _whisper_encoder,
}


def build(name: str) -> Built:
    """The model in evaluation mode and its inputs, the same on every call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, inputs = MODELS[name]()
    return module.eval(), inputs
