"""The benchmark models: seeded, each returning one tensor."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from benchmarks.model_parts import Built, OneOutput, TextEncoder, with_statistics
from benchmarks.synthetic_models import DEPTHS, MATMULS, SMALL
from benchmarks.unseen_models import UNSEEN
from benchmarks.varied_models import VARIED


class _Translator(nn.Module):
    """An encoder and a decoder, over a whole sentence at once."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, source: torch.Tensor, mask: torch.Tensor, target: torch.Tensor
    ) -> torch.Tensor:
        return self.model(source, mask, decoder_input_ids=target, use_cache=False).logits


class _UNet(nn.Module):
    """One level, around the levels below it."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.enter = _two_convolutions(channels, width)
        self.below = None
        if depth:
            inner, up = (
                _UNet(width, 2 * width, depth - 1),
                nn.ConvTranspose2d(2 * width, width, 2, 2),
            )
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, up)
            self.leave = _two_convolutions(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.enter(x)
        return x if self.below is None else self.leave(torch.cat([x, self.below(x)], 1))


class _Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width // 2, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0])


def _two_convolutions(channels: int, width: int) -> nn.Module:
    convolutions = (nn.Conv2d(each, width, 3, padding=1) for each in (channels, width))
    return nn.Sequential(*(m for c in convolutions for m in (c, nn.BatchNorm2d(width), nn.ReLU())))


def _keyword_spotter(batch: int = 1) -> Built:
    convolutions = [nn.Conv2d(1, 64, (10, 4), stride=2, padding=(5, 1))]
    for _ in range(4):
        convolutions += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)]
    body = [layer for conv in convolutions for layer in (conv, nn.BatchNorm2d(64), nn.ReLU())]
    module = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12))
    return with_statistics(module, torch.randn(batch, 1, 49, 10))


def _autoencoder(batch: int = 1) -> Built:
    widths = [640, *[128] * 4, 8, *[128] * 4, 640]
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), (torch.randn(batch, 640),)


def _mobilenet_v2(batch: int = 1) -> Built:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(tf_padding=False)
    config.num_labels = 1000
    model = MobileNetV2ForImageClassification(config)
    return with_statistics(OneOutput(model, "logits"), torch.randn(batch, 3, 224, 224))


def _resnet50() -> Built:
    from transformers import AutoModelForImageClassification

    x = torch.randn(1, 3, 224, 224)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return OneOutput(model, "logits"), (x,)


def _minilm(batch: int = 1, length: int = 128) -> Built:
    from transformers import AutoModel

    ids = torch.randint(1000, 30000, (batch, length))
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return TextEncoder(model), (ids, torch.ones_like(ids))


def _whisper_encoder() -> Built:
    from transformers import AutoModel

    x = torch.randn(1, 80, 3000)
    model = AutoModel.from_pretrained("openai/whisper-tiny")
    return OneOutput(model.encoder, "last_hidden_state"), (x,)


def _pretrained(kind: str, name: str, config: Any, **options: Any) -> Any:
    """The model of that name, or one with random weights if there is a `config`."""
    import transformers

    factory = getattr(transformers, f"AutoModelFor{kind}" if kind else "AutoModel")
    return factory.from_config(config) if config else factory.from_pretrained(name, **options)


def _vit(config: Any = None, side: int = 224) -> Built:
    model = _pretrained("ImageClassification", "google/vit-base-patch16-224", config)
    return OneOutput(model, "logits"), (torch.randn(1, 3, side, side),)


def _dinov2(config: Any = None, side: int = 224) -> Built:
    model = _pretrained("", "facebook/dinov2-small", config)
    return OneOutput(model, "last_hidden_state"), (torch.randn(1, 3, side, side),)


def _detr(config: Any = None, side: int = 480) -> Built:
    from transformers import ResNetConfig

    # The checkpoint's ResNet-50 is timm's. With its weights renamed, transformers' own will do.
    names = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        **{rf"model\.layer{n + 1}\.": f"model.encoder.stages.{n}.layers." for n in range(4)},
        **{rf"(?<=\d)\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
        **{rf"(?<=\d)\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    options = {"backbone_config": ResNetConfig(), "key_mapping": names}
    model = _pretrained("ObjectDetection", "facebook/detr-resnet-50", config, **options)
    return OneOutput(model, "logits"), (torch.randn(1, 3, side, side * 4 // 3),)


def _distilbert(config: Any = None, length: int = 128) -> Built:
    model = _pretrained("", "distilbert/distilbert-base-uncased", config)
    return TextEncoder(model), _sentence(model, length)


def _t5(config: Any = None, length: int = 128) -> Built:
    model = _pretrained("Seq2SeqLM", "google-t5/t5-small", config)
    return _Translator(model), (*_sentence(model, length), _sentence(model, length // 4)[0])


def _wav2vec2(config: Any = None, samples: int = 48000) -> Built:
    model = _pretrained("CTC", "facebook/wav2vec2-base-960h", config)
    return OneOutput(model, "logits"), (torch.randn(1, samples),)


def _unet(width: int = 32, side: int = 256, depth: int = 4) -> Built:
    module = nn.Sequential(_UNet(3, width, depth), nn.Conv2d(width, 2, 1))
    return with_statistics(module, torch.randn(1, 3, side, side))


def _lstm(width: int = 256, length: int = 64) -> Built:
    return _Tagger(width), (torch.randn(1, length, width // 2),)


def _sentence(model: Any, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and a mask that hides the last eighth as padding."""
    mask = torch.arange(length) < length - length // 8
    return torch.randint(model.config.vocab_size, (1, length)), mask[None].long()


_MAIN: dict[str, Callable[..., Built]] = {
    "keyword_spotter": _keyword_spotter,
    "autoencoder": _autoencoder,
    "mobilenet_v2": _mobilenet_v2,
    "resnet50": _resnet50,
    "minilm": _minilm,
    "whisper_encoder": _whisper_encoder,
}
_WIDER: dict[str, Callable[..., Built]] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "detr": _detr,
    "distilbert": _distilbert,
    "t5": _t5,
    "wav2vec2": _wav2vec2,
    "unet": _unet,
    "lstm": _lstm,
}
_BATCHES: dict[str, Callable[..., Built]] = {
    "keyword_spotter_x8": partial(_keyword_spotter, 8),
    "keyword_spotter_x32": partial(_keyword_spotter, 32),
    "autoencoder_x8": partial(_autoencoder, 8),
    "autoencoder_x32": partial(_autoencoder, 32),
    "mobilenet_v2_x8": partial(_mobilenet_v2, 8),
    "minilm_11_tokens": partial(_minilm, 1, 11),
    "minilm_16_tokens_x8": partial(_minilm, 8, 16),
}
_GROUPS = {"main": _MAIN, "wider": _WIDER, "varied": VARIED, "unseen": UNSEEN, "batches": _BATCHES}
_GROUPS |= {"small": SMALL, "matmuls": MATMULS, "depths": DEPTHS}
MODELS = {name: make for group in _GROUPS.values() for name, make in group.items()}
GROUPS = {name: list(group) for name, group in _GROUPS.items()}


def build(name: str, *size: Any) -> Built:
    """The model in evaluation mode and its inputs, the same on every call. `size` shrinks it."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, inputs = MODELS[name](*size)
    return module.eval(), inputs
